"""What every kind of source offers."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing

from shardwright.errors import ModelError
from shardwright.quantity import format_bytes

Chunks = Generator[bytes, None, None]


class MissingFileError(ModelError):
    pass


def split_path(path: str) -> tuple[str, str | None]:
    """The folder, and the GGUF file in it if `path` names one."""
    folder, _, last = path.rpartition("/")
    return (folder, last) if last.lower().endswith(".gguf") else (path.rstrip("/"), None)


class Source(ABC):
    """The files of one folder."""

    def __init__(self, name: str, file: str | None) -> None:
        self.name = name  # for messages: it holds no secret
        self.file = file  # the GGUF file that it names; its other parts are beside it

    @property
    def commit(self) -> str | None:
        """The version of all that was read so far. A source that is opened with it gives the same bytes, or fails."""
        return None

    @abstractmethod
    def _chunks(self, file: str, start: int, end: int) -> Chunks:
        """The bytes from `start` up to `end` or the end of the file."""

    @abstractmethod
    def size(self, file: str) -> int | None:
        """None if a server does not say."""

    def require(self, file: str, size: int) -> None:
        """So that a short file is refused now, and not after a long load."""
        if (self.size(file) or 0) < size:
            b"".join(self.stream(file, size - 1, size))

    def stream(self, file: str, start: int, end: int) -> Chunks:
        """Exactly the bytes from `start` up to `end`."""
        if start >= end:
            return
        if (size := self.size(file)) is None or end <= size:
            with closing(self._chunks(file, start, end)) as chunks:
                for chunk in chunks:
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
            if (self.size(file) or 0) <= limit and len(data := self.peek(file, 0, limit + 1)) <= limit:
                return data
        except MissingFileError:
            return None
        raise ModelError(f"{file} of {self.name} is larger than the limit of {format_bytes(limit)}")

    @abstractmethod
    def close(self) -> None: ...
