"""Sources on the network: a Hugging Face hub, and any https server.

The server is asked about each file before the cache is, so the cache gives nobody what the server would refuse them.
"""

import logging
import os
import secrets
from abc import abstractmethod
from contextlib import closing, suppress
from dataclasses import dataclass
from urllib.parse import quote, unquote

from httpx2 import URL, InvalidURL

from shardwright.api.plan import ModelRef
from shardwright.errors import ModelError
from shardwright.sources.base import Chunks, MissingFileError, Source, split_path
from shardwright.sources.disk_cache import pins
from shardwright.sources.disk_cache.cache import DiskCache, key_of
from shardwright.sources.http.client import BackOff, DownloadClient, TransientError, is_usable
from shardwright.sources.http.parallel import ParallelDownloader
from shardwright.sources.http.remote_file import FileFacts, RemoteFile, changed, read_facts
from shardwright.sources.http.sequential import SequentialDownloader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Answer:
    facts: FileFacts
    location: URL | None = None


class Remote(Source):
    _cure: str  # for a server that cannot be reached

    def __init__(self, name: str, file: str | None, home: URL, token: str, pinned: str | None) -> None:
        super().__init__(name, file)
        self._cache = DiskCache.from_environment()
        self._client = DownloadClient(home, token)
        self._parallel, self._sequential = ParallelDownloader(self._cache), SequentialDownloader(self._cache)
        self._pins = pins.Pins(pinned)
        self._files: dict[str, RemoteFile] = {}
        self._notes = key_of("notes", str(home), name, token)  # what was said to the holder of this token
        self._is_down = False

    @abstractmethod
    def _open(self, file: str) -> RemoteFile: ...

    @abstractmethod
    def _refusal(self, file: str, status: int) -> str: ...

    def _file(self, file: str) -> RemoteFile:
        if file not in self._files:
            self._files[file] = self._open(file)
        return self._files[file]

    def size(self, file: str) -> int | None:
        return self._file(file).facts.size

    def _chunks(self, file: str, start: int, end: int) -> Chunks:
        remote = self._file(file)
        end = end if remote.facts.size is None else min(end, remote.facts.size)
        way = self._parallel if remote.facts.ranged else self._sequential
        return way.stream(remote, start, end, BackOff(remote.what, self._cure))

    def _ask(self, file: str, url: URL, *, pinned: bool, method: str = "GET", retries: int = 0) -> _Answer:
        """What the server says of a file or, while it is down, what it last said to this token.

        With `pinned`, an old answer counts only if it is of the version in the commit. The server counts as down
        after `retries`.
        """
        name, noted = key_of(method, str(url)), None
        with suppress(ValueError):
            noted = FileFacts.model_validate_json(self._cache.recall(self._notes, name) or b"")
        if noted and pinned and not self._pins.holds(file, noted):
            noted = None
        back_off = BackOff(f"{file} of {self.name}", self._cure)
        while not (noted and self._is_down):
            try:
                # GET, because a signed URL is good for one method.
                with closing(self._client.open(url, range(1), method=method, hurry=bool(noted))) as response:
                    facts = read_facts(response)
                    if response.headers.get("content-length") in ("0", "1"):
                        b"".join(self._client.body(response))  # which keeps the connection
                if facts.status != 401:
                    self._cache.note(self._notes, name, facts.model_dump_json(by_alias=True).encode())
                return _Answer(facts, response.url if response.history else None)
            except TransientError as error:
                if noted and back_off.failures >= retries:
                    self._is_down = True
                    log.warning("%s cannot be reached, so the cache is used as it is: %s", self.name, error)
                else:
                    back_off.wait(error)
        return _Answer(noted)

    def _refused(self, file: str, status: int) -> ModelError:
        self._cache.forget(self._notes)
        return ModelError(self._refusal(file, status))

    def _remote(self, file: str, url: URL, answer: _Answer, version: object) -> RemoteFile:
        """`version` tells its contents from all others in the cache. None if nothing does."""
        what = f"{file} of {self.name}"
        if version is None:
            log.warning("%s comes with no ETag or Last-Modified, so a restart will fetch it again", what)
        key = key_of(version or secrets.token_hex(), answer.facts.size)
        remote = RemoteFile(self._client, url, what, answer.facts, key, lambda status: self._refused(file, status))
        remote.location = answer.location
        return remote

    def _hold_to_pins(self, file: str, facts: FileFacts) -> None:
        if not self._pins.admit(file, facts):
            raise changed(f"{file} of {self.name}")

    def close(self) -> None:
        self._sequential.close()
        self._client.close()


class Hub(Remote):
    """A folder of a repository, held at the commit that its revision first led to."""

    _cure = "check the network, or set HF_ENDPOINT to a mirror"

    def __init__(self, ref: ModelRef) -> None:
        owner, _, rest = ref.source.removeprefix("hf://").partition("/")
        repository, _, path = rest.partition("/")
        self._folder, file = split_path(f"/{path}")
        endpoint = (os.environ.get("HF_ENDPOINT", "").strip() or "https://huggingface.co").rstrip("/")
        self._base = f"{endpoint}/{owner}/{repository}"
        home = _parse(endpoint)
        if not home or "?" in endpoint or "#" in endpoint:
            raise ModelError("HF_ENDPOINT must be an http or https URL with no query, such as https://mirror.example")
        by_files = bool(ref.commit and ref.commit.startswith(pins.PREFIX))  # a mirror that names no commits
        token = _token("HF_TOKEN", "spec.model.tokenSecretRef")
        super().__init__(ref.source, file, home, token, ref.commit if by_files else None)
        self._revision, self._commit = ref.revision, None if by_files else ref.commit
        self._resolved = ref.commit is not None

    @property
    def commit(self) -> str | None:
        return self._commit or self._pins.commit

    def _url(self, file: str) -> URL:
        revision = quote(self._commit or self._revision, safe="")
        return URL(f"{self._base}/resolve/{revision}{quote(self._folder)}/{quote(file, safe='')}")

    def _resolve(self, file: str) -> None:
        # A branch may have moved, so one busy answer is no reason to go by where it was.
        facts = self._ask(file, self._url(file), pinned=False, retries=2).facts
        self._commit = facts.commit
        if not self._commit and facts.status == 200:  # some mirrors name it only to HEAD
            self._commit = self._ask(file, self._url(file), pinned=False, method="HEAD").facts.commit
        self._resolved = bool(self._commit) or facts.status == 200
        self._require(file, facts)

    def _open(self, file: str) -> RemoteFile:
        if not self._resolved:
            self._resolve(file)
        url = self._url(file)
        answer = self._ask(file, url, pinned=not self._commit)
        facts = answer.facts
        if not self._commit and facts.status in (200, 404):
            self._hold_to_pins(file, facts)
        self._require(file, facts)
        version: object = None
        if facts.content_hash:  # so a commit that changes only the model card costs no download
            version = (self._base, facts.content_hash)
        elif self._commit or facts.validator:
            version = (str(url), facts.validator)
        remote = self._remote(file, url, answer, version)
        remote.immutable = self._commit is not None
        return remote

    def _require(self, file: str, facts: FileFacts) -> None:
        if facts.status == 404:
            raise MissingFileError(f"{self.name} has no {file} at revision {self._revision}")
        if facts.status != 200:
            raise self._refused(file, facts.status)

    def _refusal(self, file: str, status: int) -> str:
        return (
            f"{self.name} was not found, or is private or gated (HTTP {status} for {file}); check spec.model.source, "
            "or give a token that has access in spec.model.tokenSecretRef (HF_TOKEN outside a cluster)"
        )


class Web(Remote):
    """A folder on an https server. A query goes with each request, and into no message."""

    _cure = "check the network and spec.model.source"

    def __init__(self, ref: ModelRef) -> None:
        name = ref.source.partition("#")[0].partition("?")[0]
        home = _parse(ref.source.partition("#")[0])
        if not home or home.userinfo:
            raise ModelError("spec.model.source is not a URL such as https://host/path, with no user or password")
        path, mark, query = home.raw_path.decode().partition("?")
        self._folder, file = split_path(path)
        self._query = mark + query
        # The hub's token is often in the environment unasked, and is no business of another server.
        token = _token("SHARDWRIGHT_SOURCE_TOKEN", "SHARDWRIGHT_SOURCE_TOKEN")
        super().__init__(name, file and unquote(file), home, token, ref.commit)

    @property
    def commit(self) -> str | None:
        return self._pins.commit

    def _url(self, file: str) -> URL:
        if file == self.file:  # spelled as it was signed
            return self._client.home
        return self._client.home.copy_with(raw_path=f"{self._folder}/{quote(file, safe='')}{self._query}".encode())

    def _open(self, file: str) -> RemoteFile:
        url = self._url(file)
        answer = self._ask(file, url, pinned=True)
        facts = answer.facts
        if facts.status not in (200, 404) and not (facts.status == 403 and self._has_access()):
            raise self._refused(file, facts.status)
        self._hold_to_pins(file, facts)
        if facts.status != 200:
            raise MissingFileError(f"{self.name} has no {file} (HTTP {facts.status})")
        # A strong tag names the contents, so a new signature costs no download. A date does not.
        tagged = facts.validator and facts.validator.startswith('"')
        address = str(url).partition("?")[0] if tagged else str(url)
        return self._remote(file, url, answer, (address, facts.validator) if facts.validator else None)

    def _has_access(self) -> bool:
        """An object store answers 403 for a missing file, and for an expired signature. A known file tells which."""
        known = next(iter(self._files), None)
        return known is not None and self._ask(known, self._url(known), pinned=True).facts.status == 200

    def _refusal(self, file: str, status: int) -> str:
        return (
            f"{self.name} refuses {file}, or has none (HTTP {status}); check spec.model.source, that a signature in it "
            "has not expired, and SHARDWRIGHT_SOURCE_TOKEN if the server needs a bearer token"
        )


def _parse(text: str) -> URL | None:
    with suppress(InvalidURL, UnicodeError):
        url = URL(text)
        return url if is_usable(url) else None
    return None


def _token(variable: str, origin: str) -> str:
    token = os.environ.get(variable, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ModelError(f"the token has characters that no token has; check {origin}")
    return token
