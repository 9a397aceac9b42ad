"""What a second replica adds to throughput. With --lab: the pauses when one of two, or of a tensor group, is lost."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.common import finish, lab_cluster, pin_workers, report, running
from tests.support import models
from tests.support.clients import counted_text, eventually
from tests.support.local import serve
from tests.support.manifests import manifest

PAIRS, CLIENTS, TOKENS = 5, 16, 48


def throughput(served, turn):
    def ask(number):
        prompt, extra = f"Story {turn}.{number}: once upon a time", {"ignore_eos": True}
        return served.complete(prompt, max_tokens=TOKENS, extra_body=extra).usage.completion_tokens

    began = time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(ask, range(CLIENTS))) / (time.monotonic() - began)


def locally():
    def replicas(count):
        # One replica may run all requests at once, so two gain only by their cores.
        spec = {"replicas": count, "maxConcurrency": CLIENTS, "quantization": {"preferred": "Int8"}}
        model = manifest(models.download(models.SMOLLM_360), model={"maxSeqLen": 2048}, speculation=False, **spec)
        return serve(model, env={"SHARDWRIGHT_THREADS": "1"})

    with replicas(2) as two, replicas(1) as one:
        pin_workers(two, 2)
        pin_workers(one)
        pairs = [[throughput(side, turn) for side in (two, one)] for turn in range(PAIRS + 1)][1:]
    ratio, speeds = median(a / b for a, b in pairs), [median(side) for side in zip(*pairs, strict=True)]
    figure = f"{ratio:.2f} ({speeds[0]:.0f} and {speeds[1]:.0f} tokens/s)"
    report("throughput, two one-core replicas over one", figure, ratio >= 1.5)


def cut_power(lab, client, node, streams):
    started, resumed = client.start_counting(200, streams), client.resumed()
    eventually(lambda: all(len(stream.deltas) >= 50 for stream in started), every=0.01)
    lab.lab("stop", node)
    assert [stream.text() for stream in started] == [counted_text(200)] * streams
    assert client.resumed() > resumed, "the streams ended before they were disturbed"
    return max(stream.longest_pause() for stream in started)


def on_the_lab():
    with lab_cluster() as lab:
        with running(lab, lab.guarded_model(placement={"shardCount": 1}, replicas=2)) as client:
            eventually(lambda: len(client.status()["serving"]) == 2)
            with lab.load(clients=2) as load:
                pause = cut_power(lab, client, lab.shards()[0]["node"], 4)
                assert load.goes_on(), load
            pause = max(pause, load.longest_pause)
            report("two replicas, a node loses power: longest pause", f"{pause:.1f} s", pause <= 5)
            report("two replicas, a node loses power: failed requests", len(load.failures), not load.failures)
        with running(lab, lab.guarded_model(placement={"shardCount": 2}, parallelism={"mode": "Tensor"})) as client:
            pause = cut_power(lab, client, lab.shards()[1]["node"], 1)
            report("a tensor group of two, a node loses power, a spare starts", f"{pause:.1f} s")


if __name__ == "__main__":
    on_the_lab() if "--lab" in sys.argv else locally()
    finish()
