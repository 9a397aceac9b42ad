"""The longest pause in one stream of 200 tokens, with default settings. With --lab, on a kubelab."""

import os
import signal
import sys
import time

from benchmarks.common import finish, lab_cluster, report, running
from tests.support import models
from tests.support.clients import counted_text, eventually
from tests.support.local import serve
from tests.support.manifests import manifest, node

TOKENS = 200


def measure(name, limit, client, fault, after=100):
    """`after` tokens, the fault comes. A planned change starts early, since it takes a while to reach the switch."""
    resumed = client.resumed()
    (stream,) = client.start_counting(TOKENS)
    eventually(lambda: len(stream.deltas) >= after, every=0.005)
    fault()
    assert stream.text() == counted_text(TOKENS)
    assert client.resumed() > resumed, f"{name}: the stream ended before it was disturbed"
    report(name, f"{stream.longest_pause():.1f} s", stream.longest_pause() <= limit)


def locally():
    def nodes(cordoned=""):
        return [node(name, "1Gi", unschedulable=name == cordoned) for name in "abc"]

    with serve(manifest(models.download(), placement={"shardCount": 3}), nodes()) as served:
        for index, number, limit in [(0, "SIGKILL", 3), (1, "SIGKILL", 3), (2, "SIGKILL", 3), (1, "SIGSTOP", 10)]:
            time.sleep(2)  # for the new pid to show
            victim = served.shards()[index]["pid"], getattr(signal, number)
            measure(f"local: {number} to worker {index + 1}", limit, served, lambda victim=victim: os.kill(*victim))
        measure("local: a node is cordoned", 1, served, lambda: served.set_nodes(*nodes("b")), after=3)


def on_the_lab():
    with lab_cluster() as lab:
        default = {"maxSeqLen": 0}
        with running(lab, lab.guarded_model(model=default)) as client:
            for index, number, limit in [(0, "SIGKILL", 3), (2, "SIGKILL", 3), (1, "SIGKILL", 3), (1, "SIGSTOP", 10)]:
                victim = lab.pod_of(lab.await_settled()[index]), getattr(signal, number)
                measure(f"lab: {number} to worker {index + 1}", limit, client, lambda victim=victim: lab.kill(*victim))
            pod = lab.pod_of(lab.await_settled()[0])["metadata"]["name"]
            measure("lab: a pod is deleted", 10, client, lambda: lab.kubectl("delete", "pod", pod, "--wait=false"))
            leaving = lab.await_settled()[1]["node"]
            measure("lab: a node is cordoned", 1, client, lambda: lab.kubectl("cordon", leaving), after=3)
            lab.kubectl("uncordon", leaving)
        for name, count, verb in [
            ("loses power, survivors take over", 3, "stop"),
            ("is unplugged, a spare starts", 2, "cut"),
        ]:
            with running(lab, lab.guarded_model(model=default, placement={"shardCount": count})) as client:
                fault = verb, lab.shards()[1]["node"]
                measure(f"lab: a node {name}", 10, client, lambda fault=fault: lab.lab(*fault))


if __name__ == "__main__":
    on_the_lab() if "--lab" in sys.argv else locally()
    finish()
