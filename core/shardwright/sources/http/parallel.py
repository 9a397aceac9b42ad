"""Streaming a range of a file from the cache and, for what that lacks, from several requests at once."""

import threading
import time
from collections import deque
from contextlib import closing

from shardwright.quantity import KIB, MIB
from shardwright.sources.base import Chunks
from shardwright.sources.disk_cache.cache import CacheEntry, DiskCache
from shardwright.sources.http.client import BackOff, TransientError
from shardwright.sources.http.remote_file import RemoteFile

LANES = 4
SMALLEST_PART = MIB
LANE_BYTES = 512 * KIB  # what a request may hold in memory, when it has no cache to write to
_CALM_SECONDS = 30  # for which a server that said it is busy gets one request at a time
_READ = 256 * KIB


class _Cached:
    failed = False

    def __init__(self, cache: DiskCache, entry: CacheEntry, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.chunks = cache.read(entry, start, end)

    def close(self) -> None:
        self.chunks.close()


class _Download:
    """One request, on a thread. It runs ahead of its reader on disk, or a little way in memory if it must."""

    def __init__(self, file: RemoteFile, cache: DiskCache, start: int, end: int) -> None:
        self.start, self.end = start, end
        self._writer = cache.begin(file.key, start, end)
        self._changed = threading.Condition()
        self._stored = self._waiting_bytes = 0
        self._waiting: deque[bytes] = deque()  # what came after the stored bytes
        self._ended = self._closed = False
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
                        self._changed.wait_for(lambda: self._closed or self._waiting_bytes < LANE_BYTES)
                        if self._closed:
                            return
                        if self._writer.add(chunk):
                            self._stored += len(chunk)
                        else:
                            self._waiting.append(chunk)
                            self._waiting_bytes += len(chunk)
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
                while not (done < self._stored or self._waiting or self._ended):
                    self._changed.wait()
                stored, chunk = self._stored, b""
                if done >= stored and self._waiting:
                    chunk = self._waiting.popleft()
                    self._waiting_bytes -= len(chunk)
                    self._changed.notify_all()
            if done < stored and not (chunk := self._writer.read(done, min(stored, done + _READ))):
                raise TransientError("the cache's disk failed")
            if not chunk:
                break
            done += len(chunk)
            yield chunk
        if self._error:
            raise self._error

    def close(self) -> None:
        """What has arrived is in the cache when this returns. The thread ends at its next chunk or time-out."""
        with self._changed:
            self._closed = True
            self._waiting.clear()
            self._writer.close()
            self._changed.notify_all()
        self.chunks.close()


class ParallelDownloader:
    def __init__(self, cache: DiskCache) -> None:
        self._cache, self._calm_at = cache, 0.0

    def stream(self, file: RemoteFile, start: int, end: int, back_off: BackOff) -> Chunks:
        step = min(max(-(-(end - start) // LANES), SMALLEST_PART), self._cache.largest_entry)
        parts: deque[_Cached | _Download] = deque()

        def part(begin: int, limit: int) -> _Cached | _Download:
            entry, stop = self._cache.find(file.key, begin, limit)
            if entry:
                return _Cached(self._cache, entry, begin, stop)
            return _Download(file, self._cache, begin, min(stop, begin + step))

        try:
            while start < end:
                if not parts or parts[0].start > start:  # the part before ended early
                    parts.appendleft(part(start, parts[0].start if parts else end))
                lanes = LANES if time.monotonic() >= self._calm_at else 1
                while len(parts) < lanes and parts[-1].end < end and not any(other.failed for other in parts):
                    parts.append(part(parts[-1].end, end))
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
                        self._calm_at = time.monotonic() + _CALM_SECONDS
        finally:
            for other in parts:
                other.close()
