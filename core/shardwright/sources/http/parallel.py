"""The download of a range from the cache and, for what that lacks, by several range requests at once."""

import threading
import time
from collections import deque
from contextlib import closing

from shardwright.quantity import KIB, MIB
from shardwright.sources.base import Chunks
from shardwright.sources.disk_cache.cache import CacheEntry, DiskCache
from shardwright.sources.http.client import BackOff, TransientError
from shardwright.sources.http.remote_file import RemoteFile

PARALLEL_REQUESTS = 4
SMALLEST_PART = MIB
BUFFER_BYTES = 512 * KIB  # what a request may hold in memory, when it has no cache to write to
_THROTTLE_SECONDS = 30  # for this long, a server that said it is busy gets one request at a time
_READ_BYTES = 256 * KIB


class _CachedPart:
    """A part of the range that is read from the cache."""

    failed = False

    def __init__(self, cache: DiskCache, entry: CacheEntry, start: int, end: int) -> None:
        self.start = start
        self.end = end
        self.chunks = cache.read(entry, start, end)

    def close(self) -> None:
        self.chunks.close()


class _DownloadedPart:
    """A part of the range that one request fetches, on a thread.

    It runs ahead of its reader on disk or, if the cache cannot be written, a little way in memory.
    """

    def __init__(self, file: RemoteFile, cache: DiskCache, start: int, end: int) -> None:
        self.start = start
        self.end = end
        self._writer = cache.writer(file.key, start, end)
        self._changed = threading.Condition()
        self._stored_bytes = 0
        self._buffered_bytes = 0
        self._buffer: deque[bytes] = deque()  # what came after the stored bytes
        self._ended = False
        self._closed = False
        self._error: Exception | None = None
        self.chunks = self._read()
        threading.Thread(target=self._run, args=(file,), name="download", daemon=True).start()

    @property
    def failed(self) -> bool:
        return self._error is not None

    def _run(self, file: RemoteFile) -> None:
        try:
            with closing(file.fetch(range(self.start, self.end))) as chunks:
                for chunk in chunks:
                    with self._changed:
                        self._changed.wait_for(lambda: self._closed or self._buffered_bytes < BUFFER_BYTES)
                        if self._closed:
                            return
                        if self._writer.add(chunk):
                            self._stored_bytes += len(chunk)
                        else:
                            self._buffer.append(chunk)
                            self._buffered_bytes += len(chunk)
                        self._changed.notify_all()
        except Exception as error:  # the reader raises it
            self._error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _read(self) -> Chunks:
        done = 0
        while True:
            with self._changed:
                while not (done < self._stored_bytes or self._buffer or self._ended):
                    self._changed.wait()
                stored = self._stored_bytes
                chunk = b""
                if done >= stored and self._buffer:
                    chunk = self._buffer.popleft()
                    self._buffered_bytes -= len(chunk)
                    self._changed.notify_all()
            if done < stored:
                chunk = self._writer.read(done, min(stored, done + _READ_BYTES))
                if not chunk:
                    raise TransientError("the cache's disk failed")
            if not chunk:
                break
            done += len(chunk)
            yield chunk
        if self._error:
            raise self._error

    def close(self) -> None:
        """Stop, and commit what has arrived to the cache. The thread ends at its next chunk or timeout."""
        with self._changed:
            self._closed = True
            self._buffer.clear()
            self._writer.close()
            self._changed.notify_all()
        self.chunks.close()


class ParallelDownloader:
    """The downloader for a server that honours Range. It fetches several parts at once, and yields them in order."""

    def __init__(self, cache: DiskCache) -> None:
        self._cache = cache
        self._throttled_until = 0.0

    def stream(self, file: RemoteFile, start: int, end: int, back_off: BackOff) -> Chunks:
        even_share = (end - start + PARALLEL_REQUESTS - 1) // PARALLEL_REQUESTS
        part_bytes = min(max(even_share, SMALLEST_PART), self._cache.largest_entry)
        parts: deque[_CachedPart | _DownloadedPart] = deque()

        def open_part(begin: int, limit: int) -> _CachedPart | _DownloadedPart:
            entry, stop = self._cache.find(file.key, begin, limit)
            if entry:
                return _CachedPart(self._cache, entry, begin, stop)
            return _DownloadedPart(file, self._cache, begin, min(stop, begin + part_bytes))

        try:
            while start < end:
                if not parts:
                    parts.append(open_part(start, end))
                elif parts[0].start > start:  # the part before ended early
                    parts.appendleft(open_part(start, parts[0].start))
                at_once = PARALLEL_REQUESTS if time.monotonic() >= self._throttled_until else 1
                while len(parts) < at_once and parts[-1].end < end and not any(part.failed for part in parts):
                    parts.append(open_part(parts[-1].end, end))
                try:
                    with closing(parts.popleft()) as first:
                        for chunk in first.chunks:
                            start += len(chunk)
                            back_off.reset()
                            yield chunk
                except TransientError as error:
                    while error.busy and parts:
                        parts.pop().close()
                    back_off.wait(error)
                    if error.busy:
                        self._throttled_until = time.monotonic() + _THROTTLE_SECONDS
        finally:
            for part in parts:
                part.close()
