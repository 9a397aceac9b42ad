"""Keeping the weight cache within its size and off the last of the disk, however many processes write to it."""

import errno
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardwright.quantity import KIB, format_bytes
from shardwright.sources.disk_cache.entries import DRAFT, is_abandoned
from shardwright.sources.http.headers import count

LOCK_SECONDS = 5.0  # a frozen process must not hold up the others' loads
_PAGE: int = 4 * KIB
_SHELF = re.compile("[0-9a-f]{32}")


def _cost(size: int) -> int:
    """Whole pages, and one for the folder that it may be alone in."""
    return (-(-size // _PAGE) + 1) * _PAGE


class DiskQuota:
    """The file `used` is the lock, and holds a total that may be too high but not too low. A count corrects it."""

    def __init__(self, root: Path, limit: int, reserve_percent: int) -> None:
        self._root, self._limit, self._reserve_percent = root, limit, reserve_percent
        self._counted = False

    @contextmanager
    def taking(self, size: int) -> Iterator[None]:
        """Makes room for a file, which is to be created inside this block. Raises OSError if there is none."""
        cost = _cost(size)
        if cost > self._limit:
            raise OSError(errno.ENOSPC, f"SHARDWRIGHT_CACHE_SIZE is only {format_bytes(self._limit)}")
        with self._locked() as ledger:
            used = count(os.pread(ledger, 32, 0).decode("latin-1")) if self._counted else None
            if used is None or used + cost > self._limit or self._spare() < cost:
                used, self._counted = self._evict(cost), True
            os.pwrite(ledger, f"{used + cost:<31}\n".encode(), 0)
            yield

    @contextmanager
    def _locked(self) -> Iterator[int]:
        self._root.parent.mkdir(0o700, parents=True, exist_ok=True)  # it may come to hold gated models
        self._root.mkdir(exist_ok=True)
        ledger = os.open(self._root / "used", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            deadline = time.monotonic() + LOCK_SECONDS
            while True:
                try:
                    fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise OSError(errno.EBUSY, "another process keeps it locked") from None
                    time.sleep(0.005)
            yield ledger
        finally:
            os.close(ledger)

    def _spare(self) -> int:
        disk = shutil.disk_usage(self._root)
        return disk.free - disk.total * self._reserve_percent // 100

    def _evict(self, cost: int) -> int:
        """Removes the entries that were used longest ago until `cost` fits. Returns what the rest take."""
        drafts, entries = self._list()
        held = sum(size for _, size, _ in entries)
        on_disk = held + self._spare()
        most = min(self._limit - drafts, on_disk) - cost
        if on_disk < cost:
            raise OSError(
                errno.ENOSPC, f"under {self._reserve_percent}% of the disk is free (SHARDWRIGHT_CACHE_RESERVE)"
            )
        if most < 0:
            raise OSError(errno.ENOSPC, "downloads under way take all of SHARDWRIGHT_CACHE_SIZE")
        if held > most:
            for _, size, path in sorted(entries):
                if held <= most * 0.95:  # a little more than is needed, so that not every write has to count
                    break
                Path(path).unlink(missing_ok=True)
                held -= size
                with suppress(OSError):
                    os.rmdir(os.path.dirname(path))
        return held + drafts

    def _list(self) -> tuple[int, list[tuple[int, int, str]]]:
        """What live drafts take, and each entry's last use, cost and path. Dead writers' drafts are removed."""
        drafts, entries = 0, []
        for shelf in list(os.scandir(self._root)):
            if not (_SHELF.fullmatch(shelf.name) and shelf.is_dir(follow_symlinks=False)):
                continue
            # Drafts first, and then a fresh list: one that is kept meanwhile is counted twice, not missed.
            for draft in Path(shelf).glob(f"*{DRAFT}"):
                with suppress(FileNotFoundError):
                    if is_abandoned(draft):
                        draft.unlink()
                    else:
                        drafts += _cost(draft.stat().st_size)
            for item in list(os.scandir(shelf)):
                with suppress(FileNotFoundError):
                    if item.is_file(follow_symlinks=False) and not item.name.endswith(DRAFT):
                        facts = item.stat()
                        entries.append((facts.st_mtime_ns, _cost(facts.st_size), item.path))
            with suppress(OSError):
                os.rmdir(shelf)  # if it is empty
        return drafts, entries
