"""How many threads to compute with."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

_MAX_THREADS = 16  # decoding is bound by memory, and more threads only wait for each other


class Threads:
    """The number of threads to compute with, from the cores, the cgroup's quota and SHARDWRIGHT_THREADS."""

    def __init__(self, colocated_workers: Callable[[], int] = lambda: 1) -> None:
        self._workers_here = colocated_workers
        self._cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
        if hasattr(os, "sched_getaffinity"):
            self._cores = min(self._cores, len(os.sched_getaffinity(0)))
        self._limit = _MAX_THREADS
        with suppress(OSError, ValueError):
            quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
            self._limit = min(int(quota) // int(period), _MAX_THREADS)
        self._fixed = 0
        with suppress(KeyError, ValueError):
            self._fixed = min(max(int(os.environ["SHARDWRIGHT_THREADS"]), 0), 256)

    def count(self, alone: bool) -> int:
        """Return the number for a step, which is `alone` if no other shard has work meanwhile.

        One request keeps one shard busy at a time, which may then have every core. Several keep all shards busy,
        and threads that outnumber the cores spend their time waiting for each other.
        """
        if self._fixed:
            return self._fixed
        cores = self._cores if alone else self._cores // self._workers_here()
        return max(min(cores, self._limit), 1)
