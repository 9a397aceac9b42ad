"""Reading byte ranges of a model's files, from a folder or from a Hugging Face hub."""

import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Generator
from pathlib import Path
from urllib.parse import quote

import httpx2

from shardwright.control import VOLUME_PATH
from shardwright.errors import ModelError
from shardwright.plan import ModelRef
from shardwright.quantity import MIB, format_bytes

log = logging.getLogger(__name__)
Chunks = Generator[bytes, None, None]
_ATTEMPTS = 5


class MissingFileError(ModelError):
    pass


class Source(ABC):
    commit: str | None = None

    def __init__(self, name: str) -> None:
        self.name = name
        # The GGUF file that it names. Its other parts, or a checkpoint's files, are read from the same folder.
        self.file = name.rpartition("/")[2] if name.lower().endswith(".gguf") else None

    @abstractmethod
    def _chunks(self, file: str, start: int, end: int) -> Chunks:
        """The bytes from `start` up to `end` or the end of the file."""

    def stream(self, file: str, start: int, end: int) -> Chunks:
        """Exactly the bytes from `start` up to `end`."""
        for chunk in self._chunks(file, start, end):
            start += len(chunk)
            yield chunk
        if start < end:
            raise ModelError(f"{file} of {self.name} is cut short: it ends before byte {end}; copy it again")

    def peek(self, file: str, start: int, end: int) -> bytes:
        """The bytes from `start` up to `end`, or fewer if the file ends before."""
        return b"".join(self._chunks(file, start, end))

    def read(self, file: str, limit: int) -> bytes | None:
        """A whole file, or None if there is none."""
        try:
            data = self.peek(file, 0, limit + 1)
        except MissingFileError:
            return None
        if len(data) > limit:
            raise ModelError(f"{file} of {self.name} is larger than the limit of {format_bytes(limit)}")
        return data

    @abstractmethod
    def close(self) -> None: ...


class Folder(Source):
    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name)
        path = path.parent if self.file else path
        if not os.path.isdir(path):
            raise ModelError(f"{name} is not a folder that can be read; name the folder that holds config.json")
        self._path = path

    def _chunks(self, file: str, start: int, end: int) -> Chunks:
        try:
            with (self._path / file).open("rb") as handle:
                handle.seek(start)
                while chunk := handle.read(min(MIB, end - handle.tell())):
                    yield chunk
        except FileNotFoundError:
            raise MissingFileError(f"{self.name} has no {file}") from None
        except OSError as error:
            raise ModelError(f"cannot read {file} of {self.name}: {error.strerror} (as user {os.getuid()})") from None

    def close(self) -> None:
        """Nothing stays open."""


class Hub(Source):
    """A repository, held at the commit that its first answer came from."""

    def __init__(self, ref: ModelRef) -> None:
        super().__init__(ref.source)
        self.commit = ref.commit
        self._revision = ref.revision
        self._endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        self._repository = ref.source.removeprefix("hf://").rstrip("/")
        token = os.environ.get("HF_TOKEN", "").strip()
        if not (token.isascii() and token.isprintable()):
            raise ModelError("the Hugging Face token has characters that no token has; check spec.model.tokenSecretRef")
        # The client drops Authorization when a redirect leaves the host.
        headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {token}"} if token else {})
        try:
            self._client = httpx2.Client(
                headers=headers, follow_redirects=True, timeout=httpx2.Timeout(120, connect=10)
            )
        except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
            raise ModelError(
                f"cannot set up downloads: {error}; check SSL_CERT_FILE and the *_PROXY variables"
            ) from None

    def _chunks(self, file: str, start: int, end: int) -> Chunks:
        failures = 0
        while start < end:
            try:
                for chunk in self._request(file, start, end):
                    start, failures = start + len(chunk), 0
                    yield chunk
                return
            except (httpx2.InvalidURL, httpx2.UnsupportedProtocol):
                raise ModelError(f"HF_ENDPOINT must be an http or https URL, not {self._endpoint!r}") from None
            except httpx2.HTTPError as error:
                failures += 1
                cause = str(error) or type(error).__name__
                if failures == _ATTEMPTS:
                    raise ModelError(
                        f"cannot fetch {file} of {self.name} from {httpx2.URL(self._endpoint).host}: {cause}; "
                        "check the network, or set HF_ENDPOINT to a mirror"
                    ) from None
                log.info("fetching %s again from byte %d: %s", file, start, cause)
                time.sleep(0.25 * 2**failures)

    def _request(self, file: str, start: int, end: int) -> Chunks:
        revision = quote(self.commit or self._revision, safe="")
        url = f"{self._endpoint}/{self._repository}/resolve/{revision}/{quote(file)}"
        with self._client.stream("GET", url, headers={"Range": f"bytes={start}-{end - 1}"}) as response:
            status = response.status_code
            if status == 416:
                return
            if status == 404:
                raise MissingFileError(f"{self.name} has no {file} at revision {self._revision}")
            if status == 429 or status >= 500:
                raise httpx2.HTTPError(f"HTTP {status}")
            if status not in (200, 206):
                raise ModelError(
                    f"{self.name} was not found, or is private or gated (HTTP {status} for {file}); check "
                    "spec.model.source, or give a token in spec.model.tokenSecretRef (HF_TOKEN outside a cluster)"
                )
            self.commit = self.commit or [*response.history, response][0].headers.get("x-repo-commit")
            position = start if status == 206 else 0  # a server that ignores Range sends it all
            for chunk in response.iter_bytes():
                if wanted := chunk[max(start - position, 0) : end - position]:
                    yield wanted
                position += len(chunk)
                if status == 200 and position >= end:
                    return

    def close(self) -> None:
        self._client.close()


def open_source(ref: ModelRef) -> Source:
    scheme, _, rest = ref.source.partition("://")
    if scheme == "hf":
        return Hub(ref)
    if scheme == "pvc":
        return Folder(ref.source, Path(VOLUME_PATH, rest.partition("/")[2].lstrip("/")))
    return Folder(ref.source, Path(rest))
