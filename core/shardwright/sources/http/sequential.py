"""Streaming a range from a server that only sends whole files.

All that passes on the way is cached, and the answer stays open for the next range, which is usually further on.
"""

from contextlib import closing

from shardwright.sources.base import Chunks
from shardwright.sources.disk_cache.cache import DiskCache
from shardwright.sources.http.client import BackOff, TransientError
from shardwright.sources.http.remote_file import RemoteFile


class _Cursor:
    def __init__(self, file: RemoteFile) -> None:
        self.file, self.position, self.spent = file, 0, False
        self._chunks, self._rest = file.fetch(None), b""

    def until(self, end: int) -> Chunks:
        while self.position < end:
            self.spent = True  # unless more comes
            if not (chunk := self._rest or next(self._chunks, b"")):
                return
            chunk, self._rest = chunk[: end - self.position], chunk[end - self.position :]
            self.position, self.spent = self.position + len(chunk), False
            yield chunk

    def close(self) -> None:
        self._chunks.close()


class SequentialDownloader:
    def __init__(self, cache: DiskCache) -> None:
        self._cache = cache
        self._idle: _Cursor | None = None

    def stream(self, file: RemoteFile, start: int, end: int, back_off: BackOff) -> Chunks:
        while start < end:
            entry, stop = self._cache.find(file.key, start, end)
            try:
                with closing(
                    self._cache.read(entry, start, stop) if entry else self._fetch(file, start, stop)
                ) as chunks:
                    for chunk in chunks:
                        start += len(chunk)
                        back_off.reset()
                        yield chunk
                if not entry and start < stop:
                    return  # the end of a file whose size was not given
            except TransientError as error:
                back_off.wait(error)

    def _fetch(self, file: RemoteFile, start: int, end: int) -> Chunks:
        if self._idle and (self._idle.file is not file or self._idle.position > start):
            self.close()
        cursor, self._idle = self._idle or _Cursor(file), None
        try:
            with closing(self._advance(cursor, end)) as chunks:
                for chunk in chunks:
                    if cursor.position > start:
                        yield chunk[-(cursor.position - start) :]
        finally:
            self.close()
            self._idle = None if cursor.spent else cursor

    def _advance(self, cursor: _Cursor, end: int) -> Chunks:
        while cursor.position < end and not cursor.spent:
            key, start = cursor.file.key, cursor.position
            entry, stop = self._cache.find(key, start, min(end, start + self._cache.largest_entry))
            if entry:
                yield from cursor.until(stop)
                continue
            with closing(self._cache.begin(key, start, stop)) as writer:
                for chunk in cursor.until(stop):
                    writer.add(chunk)
                    yield chunk

    def close(self) -> None:
        if self._idle:
            self._idle.close()
            self._idle = None
