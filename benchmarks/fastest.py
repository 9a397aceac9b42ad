"""Fastest against Even, with one of three workers at a third of the others' speed and no two enough for the model."""

import os
import signal
import threading
import time
from contextlib import contextmanager
from statistics import median

from benchmarks.common import decode_speed, finish, report
from tests.support import models
from tests.support.clients import eventually
from tests.support.local import serve
from tests.support.manifests import manifest, node

PAIRS = 7
SLICE_SECONDS = 0.0005
NODES = [node(name, "265Mi") for name in "abc"]


@contextmanager
def throttled(served):
    """Node b's worker is stopped for two thirds of the time, in slices much shorter than a step."""
    pid, done = next(shard["pid"] for shard in served.shards() if shard["node"] == "b"), threading.Event()

    def throttle():
        while not done.is_set():
            began = time.perf_counter()
            time.sleep(SLICE_SECONDS)
            os.kill(pid, signal.SIGSTOP)
            time.sleep(2 * (time.perf_counter() - began))
            os.kill(pid, signal.SIGCONT)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def speed(served):
    with throttled(served):
        return decode_speed(served)


def split(served):
    return ", ".join(f"{shard['node']} {shard['layerStart']}-{shard['layerEnd']}" for shard in served.shards())


def start(strategy):
    spec = {"placement": {"strategy": strategy}, "quantization": {"minimum": "Full"}}
    # One thread each leaves a core for the throttle.
    return serve(manifest(models.download(), model={"maxSeqLen": 512}, **spec), NODES, {"SHARDWRIGHT_THREADS": "1"})


def main():
    with start("Even") as even, start("Fastest") as fastest:
        assert len(even.shards()) == len(fastest.shards()) == 3
        report("Even", split(even))
        report("Fastest, from estimates", split(fastest))
        eventually(lambda: speed(fastest) and fastest.status()["plan"]["epoch"] > 1, 300)
        report("Fastest, once measured", f"{split(fastest)} ({fastest.status()['plan']['reason']})")
        ratio = median(speed(fastest) / speed(even) for _ in range(PAIRS))
        report("decode speed, Fastest over Even", f"{ratio:.2f}", ratio >= 1.2)
    finish()


if __name__ == "__main__":
    main()
