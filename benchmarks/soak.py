"""On a kubelab: 30 random faults under load. No request may fail, and nothing may be left behind."""

import random
import re
import signal
import threading
import time
from collections import Counter

from benchmarks.common import finish, lab_cluster, report
from shardwright.protocol.frames import PAGE_TOKENS
from tests.support.clients import Stream, counted_text, eventually

FAULTS, CLIENTS, TOKENS = 30, 3, 40
OWNED = "deployments,replicasets,pods,services,configmaps,secrets,networkpolicies,poddisruptionbudgets"


def strike(lab, rng):
    shard = rng.choice(lab.await_settled(seconds=300))
    node, pod = shard["node"], lab.pod_of(shard)
    kind = rng.choice(["kill", "freeze", "delete", "power", "unplug", "loss", "cordon", "edit"])
    match kind:
        case "kill" | "freeze":
            lab.kill(pod, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        case "delete":
            lab.kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false")
        case "power" | "unplug":
            lab.lab("stop" if kind == "power" else "cut", node)
        case "loss":
            lab.lab("loss", node, rng.choice([2, 10, 25]))
        case "cordon":
            lab.kubectl("cordon", node)
        case "edit":
            lab.patch("test", {"placement": {"strategy": rng.choice(["Fastest", "Pack", "Even", "Proportional"])}})
    time.sleep(rng.uniform(3, 10))
    lab.lab("start", node)
    lab.lab("heal", node)
    lab.kubectl("uncordon", node)
    return kind


def main():
    rng, done, outcomes = random.Random(0), threading.Event(), Counter()
    with lab_cluster() as lab:
        lab.apply(lab.guarded_model())
        lab.await_settled()
        with lab.client() as client:

            def ask():
                while not done.is_set():
                    stream = Stream(client, TOKENS)
                    stream.join()
                    whole = "".join(stream.deltas) == counted_text(TOKENS) and not stream.error
                    outcomes["whole" if whole else repr(stream.error or stream.deltas)] += 1
                    done.wait(0 if whole else 1)

            threads = [threading.Thread(target=ask, daemon=True) for _ in range(CLIENTS)]
            for thread in threads:
                thread.start()
            faults = Counter(strike(lab, rng) for _ in range(FAULTS))
            done.set()
            for thread in threads:
                thread.join()
        report("faults", ", ".join(f"{count} {kind}" for kind, count in faults.most_common()))
        report("requests", dict(outcomes), set(outcomes) == {"whole"})

        lab.await_settled(seconds=300)
        status, workers = lab.status(), lab.pods()
        urls = [f"http://{pod['status']['podIP']}:8001/metrics" for pod in workers]
        with lab.client() as client:
            kept = client.status()["cacheTokens"]["kept"] // PAGE_TOKENS
        texts = [lab.lab("inside", "curl", "-sm10", "--noproxy", "*", url) for url in urls]
        held = [int(float(re.search(r"^shardwright_cache_pages (.+)", text, re.M)[1])) for text in texts]
        pages = sum(max(count - kept, 0) for count in held)
        report("KV cache pages still allocated, beyond the prefix cache", pages, pages == 0)
        expected = {s["worker"] for s in lab.shards()} | {s["worker"] for s in status["suspects"] if s["leftOut"]}
        strays = {item["metadata"]["name"] for item in lab.get("deployments")["items"]}
        strays -= {f"test-{member}" for member in [*expected, "gateway"]}
        report(f"Deployments that no plan needs, after {status['plan']['epoch']} epochs", len(strays), not strays)
        lab.kubectl("delete", "ic", "test")
        eventually(lambda: not lab.get(OWNED, "-l", "shardwright.dev/cluster")["items"], 120, 1)
        report("objects left after deleting the InferenceCluster", 0)
    finish()


if __name__ == "__main__":
    main()
