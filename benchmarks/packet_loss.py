"""On a kubelab: how true the delivery ratio is, how soon plans react, and how little they flap.

Arguments pick parts: ratios, routing, flapping, threshold.
"""

import sys
import threading
import time
from contextlib import contextmanager

from benchmarks.common import finish, lab_cluster, report, running
from shardwright.runtime.probes import WINDOW_SECONDS
from tests.support.clients import counted_text, eventually


def pinned(lab):
    return lab.guarded_model(shards=[{"node": node} for node in lab.workers])


def seconds_until(check):
    began = time.monotonic()
    eventually(check, 180, 0.5)
    return time.monotonic() - began


@contextmanager
def under_load(client):
    done, answers = threading.Event(), []

    def ask():
        while not done.is_set():
            try:
                answers.append(client.count(8))
            except Exception as error:
                answers.append(error)

    threads = [threading.Thread(target=ask) for _ in range(2)]
    for thread in threads:
        thread.start()
    yield
    done.set()
    for thread in threads:
        thread.join()
    assert set(answers) == {counted_text(8)}, answers


def worst_error(lab, expected, seconds):
    errors = []
    for _ in range(seconds):
        errors += [abs(shard.get("deliveryRatio", 0) - expected) for shard in lab.shards()[:2]]
        time.sleep(1)
    return max(errors)


def ratios(lab):
    """Where the node must stay."""
    with running(lab, pinned(lab)) as client:
        for percent, precision in ((2, "Full"), (10, "Int8"), (25, "Int4")):

            def links_are(wanted):
                return lambda: [shard["link"] for shard in lab.shards()[:2]] == [wanted] * 2

            lab.lab("loss", lab.workers[1], percent)
            took = seconds_until(links_are(precision))
            time.sleep(max(WINDOW_SECONDS - took, 0))
            idle = worst_error(lab, 1 - percent / 100, 8)
            with under_load(client):
                busy = worst_error(lab, 1 - percent / 100, WINDOW_SECONDS)
            holds = max(idle, busy) <= 0.04 and links_are(precision)()
            report(f"{percent}% loss: worst error of the ratio", f"{idle:.3f} idle, {busy:.3f} under load", holds)
            lab.lab("heal", lab.workers[1])
            if precision != "Full":
                restored = seconds_until(links_are("Full"))
                report(
                    f"{percent}% loss: links are {precision} after",
                    f"{took:.0f} s; restored in {restored:.0f} s",
                    took <= 30,
                )


def routing(lab):
    """Where the model fits without it."""
    for percent in (10, 25):
        with running(lab, lab.guarded_model()) as client:
            lossy = lab.shards()[1]["node"]

            def is_used(lossy=lossy, client=client):
                return lossy in [shard["node"] for shard in client.shards()]

            lab.lab("loss", lossy, percent)
            took = seconds_until(lambda: not is_used())
            lab.lab("heal", lossy)
            figure = f"{took:.0f} s; restored in {seconds_until(is_used):.0f} s"
            report(f"{percent}% loss: the node is routed around after", figure, took <= 30)


def _changes(lab, name, losses):
    """Two models watch the same node for five minutes: one that must keep it, and one that need not."""
    free = lab.guarded_model("free")
    with running(lab, pinned(lab)):
        lab.apply(free)
        lab.await_settled("free")
        began = time.monotonic()
        for period in range(30):
            percent = losses[period % len(losses)]
            lab.lab("loss", lab.workers[1], percent)
            time.sleep(max(began + 10 * (period + 1) - time.monotonic(), 0))
        changes = [lab.status(model)["plan"]["epoch"] - 1 for model in ("test", "free")]
        report(f"plan changes in 5 minutes, {name}", f"{changes[0]} pinned, {changes[1]} free", max(changes) <= 2)
        lab.kubectl("delete", "ic", "free")


def flapping(lab):
    _changes(lab, "25% loss on and off every 10 s", [25, 0])


def threshold(lab):
    _changes(lab, "20% loss", [20])


if __name__ == "__main__":
    with lab_cluster() as cluster:
        for part in (ratios, routing, flapping, threshold):
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                part(cluster)
    finish()
