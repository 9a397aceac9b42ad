"""Several pipelines and several gateways, with real processes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models
from tests.support.clients import COUNTING, Client, Stream, counted_text, eventually
from tests.support.local import serve
from tests.support.manifests import manifest


@pytest.mark.slow
def test_two_replicas_share_requests_by_load_and_prefix_and_one_takes_over_from_the_other():
    with serve(manifest(models.download(), model={"maxSeqLen": 2048}, replicas=2, maxConcurrency=2)) as served:
        eventually(lambda: len(served.status()["serving"]) == 2)
        epochs = served.status()["serving"]
        for story in ("Once upon a time. " * 30, "It was a dark night. " * 30):
            usages = [served.complete(story, max_tokens=1).usage for _ in range(5)]
            assert [usage.prompt_tokens_details.cached_tokens > 0 for usage in usages] == [False] + [True] * 4

        streams = served.start_counting(streams=4)
        assert served.status()["requests"] == {"running": 4, "waiting": 0}
        os.kill(served.worker_pid(0), signal.SIGKILL)
        assert all(stream.goes_on() for stream in streams)
        assert served.resumed() == 2
        eventually(lambda: served.status()["serving"] == epochs)


@pytest.mark.slow
def test_two_gateways_wake_a_model_share_its_small_kv_cache_and_one_that_dies_leaves_nothing_held():
    spec = {"replicas": 0, "idleSeconds": 3, "gateways": 2, "cacheTokens": 256, "prefixReuse": False}
    with serve(manifest(models.download(), placement={"shardCount": 2}, **spec)) as served:

        def gateway_of(client):
            client.http.get("/health")
            port = client.http.get("/health").extensions["network_stream"].get_extra_info("client_addr")[1]
            return next(p for p in served.running("gateway") if any(port in c.raddr for c in p.net_connections()))

        assert ["profileDigest" in gateway.report() for gateway in served.gateways()] == [True, True]
        assert (served.http.get("/health").json(), served.running("worker")) == ({"status": "asleep"}, [])
        clients = {}  # a kept connection to each

        def reaches_both():
            client = Client(served.url)
            clients.setdefault(gateway_of(client), client)
            return len(clients) == 2

        eventually(reaches_both, every=0)

        def ask(client):
            body = {"prompt": COUNTING, "temperature": 0, "max_tokens": 40, "n": 3}
            return [choice["text"] for choice in client.http.post("/v1/completions", json=body).json()["choices"]]

        with ThreadPoolExecutor() as pool:  # each alone would fill the cache
            assert list(pool.map(ask, clients.values())) == [[counted_text(40)] * 3] * 2

        (victim, doomed), (_, other) = clients.items()
        body = {"prompt": COUNTING, "temperature": 0, "max_tokens": 190, "stream": True}
        with doomed.http.stream("POST", "/v1/completions", json=body) as response:
            lines = response.iter_lines()
            next(lines)
            workers = served.workers()  # now, since its connection may be to the victim
            victim.suspend()  # so that only its death can free the pages
            assert all(worker.report()["cachePages"] for worker in workers)
            victim.kill()
            eventually(lambda: not any(worker.report()["cachePages"] for worker in workers))
        assert Stream(other, 10).text() == counted_text(10)
        eventually(lambda: other.status()["asleep"] and not served.running("worker"))
