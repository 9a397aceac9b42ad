"""Tensor against Pipeline on two shards of one core each, and the link delay at which the gain is gone.

It needs unshare, ip and iptables. With the argument `quick`, it leaves out the delays.
"""

import os
import socket
import sys
import threading
import time
from contextlib import contextmanager
from itertools import pairwise
from statistics import median

from benchmarks import network
from benchmarks.common import decode_speed, finish, pin_workers, report
from tests.support import models
from tests.support.local import serve
from tests.support.manifests import manifest

PAIRS, DELAYED_PAIRS = 9, 3
DELAYS = (0.05e-3, 0.15e-3, 0.3e-3, 0.6e-3)
_FOLDER = "SHARDWRIGHT_BENCHMARK_MODEL"


@contextmanager
def two_shards(mode):
    spec = {"parallelism": {"mode": mode}, "placement": {"shardCount": 2, "strategy": "Fastest"}, "speculation": False}
    spec |= {"model": {"maxSeqLen": 2048}, "quantization": {"preferred": "Int8", "minimum": "Int8"}}
    with serve(manifest(f"file://{os.environ[_FOLDER]}", **spec), env={"SHARDWRIGHT_THREADS": "1"}) as served:
        pin_workers(served)
        decode_speed(served, 8)
        yield served


def compare(tensor, pipeline, pairs, tokens):
    found = [(decode_speed(tensor, tokens), decode_speed(pipeline, tokens)) for _ in range(pairs)]
    ratio, speeds = median(a / b for a, b in found), [median(side) for side in zip(*found, strict=True)]
    return ratio, f"{ratio:.2f} ({speeds[0]:.1f} and {speeds[1]:.1f} tokens/s)"


def round_trip(listener):
    """As the delay turns out, since holding a packet takes time of its own."""
    with socket.create_connection(listener.getsockname()) as near, listener.accept()[0] as far:

        def echo():
            while far.send(far.recv(1)):
                pass

        echoing, times = threading.Thread(target=echo), []
        echoing.start()
        for _ in range(200):
            began = time.perf_counter()
            near.send(b".")
            near.recv(1)
            times.append(time.perf_counter() - began)
        near.shutdown(socket.SHUT_WR)
        echoing.join()
    return median(times)


def main():
    if not network.is_inside():
        os.environ[_FOLDER] = str(models.download(models.SMOLLM_360))
    network.enter()
    with two_shards("Tensor") as tensor, two_shards("Pipeline") as pipeline:
        ratio, figure = compare(tensor, pipeline, PAIRS, 48)
        report("decode speed, Tensor over Pipeline", figure, ratio > 1)
        if "quick" not in sys.argv:
            with_delays(tensor, pipeline, ratio)
    finish()


def with_delays(tensor, pipeline, undelayed):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pids = [shard["pid"] for served in (tensor, pipeline) for shard in served.shards()]
        ports = [listener.getsockname()[1], *(port for pid in pids for port in network.ports_of(pid))]
        points = [(round_trip(listener), undelayed)]
        for delay in DELAYS:
            with network.delaying(ports, delay):
                trip, (ratio, figure) = round_trip(listener), compare(tensor, pipeline, DELAYED_PAIRS, 32)
            report(f"the same with round trips of {trip * 1000:.2f} ms", figure)
            points.append((trip, ratio))
    for (before, above), (after, below) in pairwise(points):
        if above >= 1 > below:
            # A token's time grows in a line with the delay, so its inverse is what can be interpolated.
            turning = before + (after - before) * (1 - 1 / above) / (1 / below - 1 / above)
            report("the round trip at which both are as fast", f"{turning * 1000:.2f} ms")


if __name__ == "__main__":
    main()
