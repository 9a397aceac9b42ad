"""What the benchmarks share."""

import os
import sys
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil

from tests.support.api_reader import api_reader
from tests.support.clients import eventually
from tests.support.cluster import Cluster, lab_hub

_missed = []


def report(name, figure, holds=True):
    print(f"{name:<66} {figure}{'' if holds else '   MISSED'}", flush=True)
    _missed.extend([name] * (not holds))


def finish():
    sys.exit(f"missed: {'; '.join(_missed)}" if _missed else 0)


def decode_speed(client, tokens=64):
    """Tokens a second, from the first token on."""
    times = [time.monotonic() for _ in client.complete("Counting: 1, 2, 3,", max_tokens=tokens, stream=True)]
    return (tokens - 1) / (times[-1] - times[0])


def pin(pids):
    """Gives each process a core of its own, as separate machines would have."""
    for core, pid in zip(sorted(os.sched_getaffinity(0)), pids, strict=False):
        for thread in psutil.Process(pid).threads():
            os.sched_setaffinity(thread.id, {core})


def pin_workers(served, replicas=1):
    eventually(lambda: len(served.status()["serving"]) == replicas and all("pid" in s for s in served.shards()))
    pin(shard["pid"] for shard in served.shards())


def read_speed(size, cores):
    """Bytes a second, with so many cores each reading its part of an array as large as the weights."""
    # A dot product reads two places at once, which keeps more of a core's loads in flight than one scan does.
    parts, times = np.ones((cores, 2, size // cores // 8), np.float32), []
    passes = max(2**30 // size, 1)  # so that starting the threads takes no share of the time

    def read(part):
        for _ in range(passes):
            np.dot(*part)

    for _ in range(9):
        threads = [threading.Thread(target=read, args=(part,)) for part in parts]
        began = time.monotonic()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        times.append((time.monotonic() - began) / passes)
    return size / min(times)


@contextmanager
def lab_cluster():
    """The running kubelab of four nodes, with the image built and the chart installed."""
    kubeconfig = os.environ["KUBECONFIG"]
    with api_reader(kubeconfig) as api, ExitStack() as stack:
        cluster = Cluster(kubeconfig, os.environ.get("IMAGE", "localhost/shardwright:dev"), api)
        assert cluster.is_lab and cluster.others, "this benchmark needs `kubelab up 4`"  # noqa: PT018
        cluster.hub_url = stack.enter_context(lab_hub()).url
        cluster.install()
        cluster.namespace = f"bench-{uuid.uuid4().hex[:8]}"
        cluster.kubectl("create", "namespace", cluster.namespace)
        cluster.set_memory("1Gi", "1Gi", "1Gi")
        try:
            yield cluster
        except BaseException:
            print(cluster.describe())
            raise
        finally:
            cluster.mend()
            cluster.kubectl("delete", "namespace", cluster.namespace, "--wait=false")
            cluster.reset_nodes()


@contextmanager
def running(cluster, manifest):
    cluster.apply(manifest)
    cluster.await_settled()
    with cluster.client() as client:
        yield client
    cluster.mend()
    cluster.kubectl("delete", "ic", "test", "--cascade=foreground")
