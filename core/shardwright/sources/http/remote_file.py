"""One version of one remote file: learning what it is, and making sure that each later answer is of the same."""

from collections.abc import Callable
from contextlib import closing

from httpx2 import URL, Response

from shardwright.errors import ModelError
from shardwright.records import Record
from shardwright.sources.base import Chunks
from shardwright.sources.http.client import DownloadClient, TransientError
from shardwright.sources.http.headers import content_range, count


class FileFacts(Record):
    """What a server said of a file. The cache keeps it as a note."""

    status: int = 200  # 200 if it is there, whether in ranges or not
    size: int | None = None
    ranged: bool = False
    validator: str | None = None
    content_hash: str | None = None  # the hub's, which outlasts commits
    commit: str | None = None


def read_facts(response: Response) -> FileFacts:
    """From the answer to a request for the first byte."""
    status, headers = response.status_code, response.headers

    def first(name: str) -> str | None:
        return next((hop.headers[name] for hop in [*response.history, response] if hop.headers.get(name)), None)

    commit = first("x-repo-commit")
    commit = commit if commit and commit.isascii() and commit.isalnum() and len(commit) <= 64 else None
    if status not in (200, 206, 416):
        return FileFacts(status=status, commit=commit)
    served = content_range(headers.get("content-range", "")) if status == 206 else None
    size = served.size if served else {200: count(headers.get("content-length", "")), 416: 0}.get(status)
    if status != 416 and _is_encoded(response):
        served, size = None, None
    return FileFacts(
        size=size,
        ranged=served is not None,
        validator=_validator(response) if size != 0 else "empty",
        content_hash=first("x-linked-etag"),
        commit=commit,
    )


def _validator(response: Response) -> str | None:
    tag, date = (response.headers.get(name, "") for name in ("etag", "last-modified"))
    return tag if tag and not tag.startswith("W/") else f"{tag} {date}".strip() or None


def _is_encoded(response: Response) -> bool:
    return response.headers.get("content-encoding", "identity").lower() not in ("identity", "")


def changed(what: str) -> ModelError:
    return ModelError(
        f"{what} has changed since the model was first read; put it back, or set spec.model.revision to any new "
        "value to load the new version"
    )


class RemoteFile:
    def __init__(
        self,
        client: DownloadClient,
        url: URL,
        what: str,
        facts: FileFacts,
        key: str,
        refused: Callable[[int], ModelError],
    ) -> None:
        self._client, self._url, self._refused = client, url, refused
        self.what, self.facts, self.key = what, facts, key
        self.immutable = False  # whether its URL names a commit; a CDN's tags may then differ from answer to answer
        self.location: URL | None = None  # where the URL led, so that the hub is not asked for each range

    def fetch(self, span: range | None) -> Chunks:
        """One request, for a range or for all. It may bring less than the range, but never nothing."""
        with closing(self._open(span)) as response:
            position, end = self._check(response, span)
            start, stop = (span.start, span.stop) if span else (0, end)
            for chunk in self._client.body(response):
                if end is not None and position + len(chunk) > end:
                    raise self._wrong("more bytes than it announced")
                if wanted := chunk[max(start - position, 0) : None if stop is None else max(stop - position, 0)]:
                    yield wanted
                position += len(chunk)
                if stop is not None and stop != end and position >= stop:
                    return  # it sends more than was asked for
            if end is not None and position < end:
                raise TransientError(f"the answer ended at byte {position} of {end}")

    def _open(self, span: range | None) -> Response:
        location = self.location
        if location:
            try:
                response = self._client.open(location, span)
            except TransientError as error:
                self.location = location if error.busy else None
                raise
            if response.is_success:
                return response
            response.close()
        # A signed address expires. It may also be good for one range only, so name none when asking for the next.
        abroad = location is not None and not self._client.is_home(location)
        response = self._client.open(self._url, span, only_abroad=abroad)
        self.location = response.url if response.history and response.is_success else None
        return response

    def _check(self, response: Response, span: range | None) -> tuple[int, int | None]:
        """Where in the file the body begins and ends."""
        status, size = response.status_code, self.facts.size
        if status in (404, 416):
            raise changed(self.what)
        if status not in (200, 206):
            raise self._refused(status)
        if not self.immutable and _validator(response) != self.facts.validator:
            raise changed(self.what)
        length = None if _is_encoded(response) else count(response.headers.get("content-length", ""))
        if status == 200:
            if None not in (size, length) and size != length:
                raise changed(self.what)
            return 0, size
        served = content_range(response.headers.get("content-range", ""))
        if served and size is not None and served.size != size:
            raise changed(self.what)
        if not served or served.start != (span.start if span else 0) or length not in (None, served.end - served.start):
            raise self._wrong("another range than was asked for")
        if _is_encoded(response):
            raise self._wrong("a compressed range")
        return served.start, served.end if span else served.size

    def _wrong(self, sent: str) -> ModelError:
        return ModelError(f"cannot fetch {self.what}: the server sent {sent}; check it, and any proxy on the way")
