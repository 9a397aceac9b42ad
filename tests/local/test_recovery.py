"""Faults in local mode, with real processes."""

import os
import signal
import socket
import struct
from pathlib import Path

import openai
import psutil
import pytest

from shardwright.protocol import frames
from shardwright.runtime.tls import Credentials
from shardwright_worker.transport.link import Link
from tests.support import models
from tests.support.clients import Stream, counted_text, eventually
from tests.support.local import serve
from tests.support.manifests import manifest, node

TOKENS = 60


def three_shards(**spec):
    return manifest(models.download(), model={"maxSeqLen": 2048}, placement={"shardCount": 3}, **spec)


def nodes(memory, names="abc"):
    return [node(name, memory) for name in names]


@pytest.fixture(scope="module")
def served():
    with serve(three_shards(), nodes("1Gi")) as running:
        yield running


@pytest.mark.parametrize(
    ("index", "number"),
    [
        pytest.param(0, "SIGKILL", marks=pytest.mark.slow),
        (1, "SIGKILL"),
        pytest.param(2, "SIGKILL", marks=pytest.mark.slow),
        pytest.param(1, "SIGSTOP", marks=pytest.mark.slow),
    ],
)
def test_eight_streams_outlive_a_worker(served, index, number):
    victim = served.shards()[index]["pid"]
    streams = served.start_counting(TOKENS, 8)
    os.kill(victim, getattr(signal, number))
    assert all(stream.is_alive() for stream in streams)
    assert [stream.text() for stream in streams] == [counted_text(TOKENS)] * 8
    assert not psutil.pid_exists(victim)
    eventually(lambda: served.shards()[index].get("pid", victim) != victim)


def test_a_sampled_answer_goes_on_as_it_would_have(served):
    def ask(kill):
        pieces, victim = [], eventually(lambda: served.shards()[2].get("pid"))
        options = {"temperature": 1, "seed": 9, "max_tokens": 80 if kill else 24}  # long enough for a late kill
        for chunk in served.complete("Once upon a time", stream=True, **options):
            pieces.append(chunk.choices[0].text)
            if kill and len(pieces) == 2:
                os.kill(victim, signal.SIGKILL)
        return "".join(pieces)

    # With this seed each of the first 24 draws wins by 0.2 or more, far above what a replay's rounding can move.
    resumed = served.resumed()
    assert ask(kill=True).startswith(ask(kill=False))
    assert served.resumed() > resumed


def test_r7_other_versions_and_epochs_are_refused_at_the_handshake(served):
    process = psutil.Process(eventually(lambda: served.shards()[0].get("pid")))
    port = next(item.laddr.port for item in process.net_connections("udp"))
    flags = process.cmdline()
    hello = frames.Hello(role=0, to=f"{flags[flags.index('--cluster') + 1]}/{flags[flags.index('--name') + 1]}")
    tls = Credentials(Path(flags[flags.index("--tls") + 1])).context(server=False)
    other_version = bytearray(frames.encode(hello, 1))
    struct.pack_into("<H", other_version, 4, frames.PROTOCOL_VERSION + 1)
    for data, cause in [
        (
            other_version,
            f"protocol versions {frames.PROTOCOL_VERSION + 1} and {frames.PROTOCOL_VERSION} cannot work together",
        ),
        (frames.encode(hello, 99), "epoch 99 is not loaded"),
        (frames.encode(hello.model_copy(update={"to": "another/worker"}), 1), "another worker"),
    ]:
        connection = tls.wrap_socket(socket.create_connection(("127.0.0.1", port)))
        connection.sendall(data)
        link = Link(connection)
        with pytest.raises(frames.LinkError, match=cause):
            link.receive()
        link.close()
    assert served.count(8) == counted_text(8)


@pytest.mark.slow
def test_a_lost_node_lowers_precision_in_the_same_processes_until_it_returns():
    with serve(three_shards(), nodes("260Mi")) as served:
        before = {shard["node"]: shard["pid"] for shard in served.shards()}
        (stream,) = served.start_counting()
        served.set_nodes(*nodes("260Mi", "ac"))
        eventually(lambda: len(served.shards()) == 2)
        assert stream.goes_on()
        assert {shard["node"]: shard["pid"] for shard in served.shards()} == {name: before[name] for name in "ac"}
        assert served.http.post("/v1/completions", json={"prompt": "a"}).headers["X-Shardwright-Precision"] == "Int8"
        assert "WeightsLowered" in served.log()

        served.set_nodes(*nodes("260Mi"))
        eventually(lambda: [shard["weights"] for shard in served.shards()] == ["Full"] * 3)
        assert served.count(8) == counted_text(8)


@pytest.mark.slow
def test_r2_with_no_plan_requests_wait_and_then_fail_clearly():
    # With a threshold of 1, a worker that is slow for one interval would count as lost.
    tolerance = {"holdSeconds": 1, "failureThreshold": 1, "healthIntervalSeconds": 5}
    spec = three_shards(quantization={"minimum": "Full"}, faultTolerance=tolerance)
    with serve(spec, nodes("260Mi")) as served:
        (stream,) = served.start_counting()
        name = served.shards()[1]["worker"]

        def kill_it():
            for child in served.children():
                try:
                    if name in child.cmdline():
                        child.kill()
                except psutil.NoSuchProcess:
                    continue

        eventually(lambda: kill_it() or not stream.is_alive(), every=0.02)
        assert isinstance(stream.error, openai.APIError)
        assert "no plan could serve this request for 1 s" in str(stream.error)
        assert served.http.get("/health").status_code == 503
        late = Stream(served, 4)
        eventually(lambda: kill_it() or not late.is_alive(), every=0.02)
        assert late.error.status_code == 503
        assert int(late.error.response.headers["Retry-After"]) >= 1
        assert "DoesNotFit" in served.log()

        eventually(lambda: served.http.get("/health").status_code == 200)
        assert served.count(8) == counted_text(8)
