"""The weight cache: ranges of remote files, on a disk that processes share. docs/sources.md gives the layout.

No trouble with it fails a load. What cannot be read is fetched, and what cannot be written is passed on unkept.
"""

import hashlib
import json
import logging
import os
import re
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from shardwright.errors import ModelError
from shardwright.quantity import KIB, MIB, parse_quantity
from shardwright.sources.base import Chunks
from shardwright.sources.disk_cache.entries import BLOCK, DRAFT, DamagedError, UnfinishedEntry, read_entry, stored_size
from shardwright.sources.disk_cache.quota import DiskQuota
from shardwright.sources.http.headers import count

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
DEFAULT_SIZE = "100Gi"
DEFAULT_RESERVE = 16  # percent; a kubelet begins to evict pods when under 15% of its image disk is free
LARGEST_ENTRY = 32 * MIB
REST_SECONDS = 10.0  # after a failed write
_RANGE = re.compile("(0|[1-9][0-9]{0,17})-([1-9][0-9]{0,17})")


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class CacheEntry:
    key: str  # of one version of one file
    start: int
    end: int

    @property
    def name(self) -> str:
        return f"{self.start}-{self.end}"


class DiskCache:
    def __init__(self, folder: Path | None, limit: int, reserve_percent: int) -> None:
        """With no folder it holds nothing."""
        self._root = folder / f"v{FORMAT_VERSION}" if folder else None
        self._room = DiskQuota(self._root, limit, reserve_percent) if self._root else None
        # Small enough that a few downloads under way leave room for what is kept.
        self.largest_entry: int = min(max(limit // 16, 64 * KIB), LARGEST_ENTRY) if folder else LARGEST_ENTRY
        self._bad: set[CacheEntry] = set()  # those that could not be removed
        self._warned, self._rests_until = False, 0.0

    @classmethod
    def from_environment(cls) -> "DiskCache":
        folder = os.environ.get("SHARDWRIGHT_CACHE", "")
        if folder.lower() == "off":
            return cls(None, 0, 0)
        try:
            limit = int(parse_quantity(os.environ.get("SHARDWRIGHT_CACHE_SIZE") or DEFAULT_SIZE))
        except ValueError as error:
            raise ModelError(f"SHARDWRIGHT_CACHE_SIZE: {error}") from None
        reserve = os.environ.get("SHARDWRIGHT_CACHE_RESERVE") or str(DEFAULT_RESERVE)
        if (percent := count(reserve.removesuffix("%"))) is None or percent > 100:
            raise ModelError(f"SHARDWRIGHT_CACHE_RESERVE: {reserve!r} is not a percentage from 0 to 100")
        folder = folder or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardwright")
        if (folder := os.path.expanduser(folder)).startswith("~"):
            log.warning("weights are not cached, because there is no home folder; set SHARDWRIGHT_CACHE")
            return cls(None, 0, 0)
        return cls(Path(folder).absolute() if limit else None, limit, percent)

    def find(self, key: str, start: int, end: int) -> tuple[CacheEntry | None, int]:
        """The entry that holds the byte at `start`, if any, and how far towards `end` that answer holds."""
        entries = []
        with suppress(OSError):
            for name in os.listdir(self._root / key) if self._root else []:
                if (match := _RANGE.fullmatch(name)) and int(match[2]) > max(start, int(match[1])):
                    entries.append(CacheEntry(key, int(match[1]), int(match[2])))
        entries = [entry for entry in entries if entry not in self._bad]
        if found := max((e for e in entries if e.start <= start), key=lambda entry: entry.end, default=None):
            return found, min(found.end, end)
        return None, min([end, *(entry.start for entry in entries)])

    def read(self, entry: CacheEntry, start: int, end: int) -> Chunks:
        """It ends early if the entry is damaged or gone, and then `find` no longer offers it."""
        try:
            for chunk in self._read(entry, start, end):
                start += len(chunk)
                yield chunk
        except (DamagedError, OSError) as error:
            if not isinstance(error, FileNotFoundError):  # evicted by another process
                log.warning("%s is damaged or cannot be read; fetching it again", self._path(entry))
                self._salvage(entry, start)
            try:
                self._path(entry).unlink(missing_ok=True)
            except OSError:
                self._bad.add(entry)

    def _path(self, entry: CacheEntry) -> Path:
        assert self._root
        return self._root / entry.key / entry.name

    def _read(self, entry: CacheEntry, start: int, end: int) -> Chunks:
        label, length = f"{entry.key}/{entry.start}", entry.end - entry.start
        return read_entry(self._path(entry), label, length, start - entry.start, end - entry.start)

    def _salvage(self, entry: CacheEntry, end: int) -> None:
        """What came before the damage is not fetched now, so it would be missing next time."""
        if end > entry.start:
            with closing(self.begin(entry.key, entry.start, end)) as writer, suppress(DamagedError, OSError):
                for chunk in self._read(entry, entry.start, end):
                    writer.add(chunk)

    def begin(self, key: str, start: int, end: int) -> "CacheWriter":
        return CacheWriter(self, self._draft(key, str(start), end - start), start)

    def recall(self, key: str, name: str) -> bytes | None:
        """A note: a small entry that has a name in place of a range."""
        with suppress(DamagedError, OSError):
            if self._root and 0 < (length := (self._root / key / name).stat().st_size - 4) <= BLOCK:
                return b"".join(read_entry(self._root / key / name, f"{key}/{name}", length, 0, length))
        return None

    def note(self, key: str, name: str, data: bytes) -> None:
        if self.recall(key, name) != data and (draft := self._draft(key, name, len(data))):
            try:
                draft.append(data)
                draft.keep(name)
            except OSError as error:
                draft.discard()
                self.failed(error)

    def forget(self, key: str) -> None:
        with suppress(OSError):
            for path in (self._root / key).iterdir() if self._root else []:
                if path.suffix != DRAFT:
                    path.unlink(missing_ok=True)

    def failed(self, error: OSError) -> None:
        self._rests_until = time.monotonic() + REST_SECONDS
        if self._root and not self._warned:
            self._warned = True
            log.warning(
                "cannot write to the weight cache in %s: %s. The load goes on, but a restart will fetch again; "
                "make room there, or set SHARDWRIGHT_CACHE to another folder or to off",
                self._root.parent,
                error.strerror or error,
            )

    def _draft(self, key: str, place: str, most: int) -> UnfinishedEntry | None:
        if not (self._root and self._room) or time.monotonic() < self._rests_until:
            return None
        try:
            with self._room.taking(stored_size(most)):
                (self._root / key).mkdir(exist_ok=True)
                return UnfinishedEntry(self._root / key, f"{key}/{place}", most)
        except OSError as error:
            self.failed(error)
            return None


class CacheWriter:
    """Keeps as much of the beginning of a range as arrives and fits."""

    def __init__(self, cache: DiskCache, draft: UnfinishedEntry | None, start: int) -> None:
        self._cache, self._draft, self._start = cache, draft, start
        self._stopped = False

    def add(self, data: bytes) -> bool:
        """Whether it was stored. After the first no, nothing more is."""
        if not self._draft or self._stopped:
            return False
        try:
            self._draft.append(data)
        except OSError as error:
            self._stopped = True
            self._cache.failed(error)
        return not self._stopped

    def read(self, start: int, end: int) -> bytes:
        """Of what was stored, counted from its first byte. Empty if the disk fails."""
        try:
            return self._draft.read(start, end) if self._draft else b""
        except OSError as error:
            self._cache.failed(error)
            return b""

    def close(self) -> None:
        draft, self._draft = self._draft, None
        if draft and not draft.length:
            draft.discard()
        elif draft:
            try:
                draft.keep(f"{self._start}-{self._start + draft.length}")
            except OSError as error:
                self._cache.failed(error)
