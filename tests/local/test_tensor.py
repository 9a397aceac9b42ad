"""Tensor-parallel groups of real processes, and their faults."""

import os
import signal

import pytest

from tests.support import models
from tests.support.clients import counted_text, eventually
from tests.support.local import serve
from tests.support.manifests import manifest, node

TOKENS = 48


def nodes(names):
    return [node(name, "1Gi") for name in names]


@pytest.mark.slow
def test_no_answer_is_lost_as_members_die_freeze_leave_and_return():
    spec = {"parallelism": {"mode": "Tensor"}, "placement": {"shardCount": 2, "strategy": "Even"}}
    with serve(manifest(models.download(), model={"maxSeqLen": 1024}, **spec), nodes("ab")) as served:

        def ranks():
            return [(shard["layerStart"], shard["layerEnd"], shard.get("rank")) for shard in served.shards()]

        assert ranks() == [(0, 30, 0), (0, 30, 1)]
        for rank, number in [(0, signal.SIGKILL), (1, signal.SIGSTOP)]:
            victim, resumed = served.worker_pid(rank), served.resumed()
            streams = served.start_counting(TOKENS, 3)
            os.kill(victim, number)
            assert [stream.text() for stream in streams] == [counted_text(TOKENS)] * 3
            assert served.resumed() > resumed
            eventually(lambda: len({shard.get("pid") for shard in served.shards()} - {None, victim}) == 2)  # noqa: B023

        (stream,) = served.start_counting()
        served.set_nodes(*nodes("b"))
        eventually(lambda: ranks() == [(0, 30, None)])
        assert stream.goes_on()
        served.set_nodes(*nodes("ab"))
        eventually(lambda: ranks() == [(0, 30, 0), (0, 30, 1)])
        assert served.count(8) == counted_text(8)


@pytest.mark.slow
def test_two_groups_of_two_make_a_pipeline():
    spec = {"parallelism": {"mode": "Hybrid"}, "placement": {"shardCount": 4}, "quantization": {"preferred": "Int8"}}
    with serve(manifest(models.download(), model={"maxSeqLen": 1024}, **spec), nodes("ab")) as served:
        shards = served.shards()
        assert [shard["rank"] for shard in shards] == [0, 1, 0, 1]
        assert shards[0]["node"] == shards[1]["node"] != shards[2]["node"] == shards[3]["node"]
        streams, resumed = served.start_counting(TOKENS, 3), served.resumed()  # a faster plan may have moved them
        os.kill(served.worker_pid(3), signal.SIGKILL)
        assert [stream.text() for stream in streams] == [counted_text(TOKENS)] * 3
        assert served.resumed() > resumed
