"""One real worker's sessions, with this test as its gateways and as the next worker."""

import socket
import threading
import tracemalloc

import numpy as np
import pytest

from shardwright.api.capacity import CPU_STEP_TOKENS
from shardwright.api.plan import ModelRef, Pipeline, ReplicaPlan, Shard
from shardwright.protocol import frames, wire
from shardwright.protocol.control import Address, Assignment
from shardwright_worker.ggml.threads import Threads
from shardwright_worker.serving.sessions import Sessions
from shardwright_worker.serving.shard_manager import ShardManager
from shardwright_worker.transport.link import Link
from tests.support.clients import eventually
from tests.support.engine import step_of
from tests.support.frames import credentials_in
from tests.support.models import TINY, write_checkpoint

CACHE = 8192
TOKENS = np.ones((CPU_STEP_TOKENS, 1), np.int32)


@pytest.fixture
def worker(tmp_path):
    """Its shard manager, and a function that opens a session and returns the links into it and out of it."""
    model = ModelRef(source=f"file://{write_checkpoint(tmp_path, TINY | {'hidden_size': 512})}")
    sizes = {"node": "n", "weights": "Full", "memory_bytes": 1, "budget_bytes": 1}
    shards = [Shard(name=n, worker=n, layer_start=a, layer_end=b, **sizes) for n, a, b in (("a", 0, 1), ("b", 1, 4))]
    plan = ReplicaPlan(epoch=1, model=model, max_seq_len=CACHE, cache_tokens=CACHE, pipelines=[Pipeline(shards=shards)])
    manager, listener, following = ShardManager("a", Threads()), *(socket.create_server(("127.0.0.1", 0)) for _ in "ab")
    ours = credentials_in(tmp_path / "tls")
    threading.Thread(target=Sessions("uid", manager, ours).run, args=(listener,), daemon=True).start()
    threading.Thread(target=manager.run, daemon=True).start()
    address = Address(host="127.0.0.1", port=following.getsockname()[1])
    manager.assign(Assignment(name="test", model=model, plans=[plan], addresses={"b": address}))
    eventually(lambda: manager.runner(1))

    def open_session(welcome=True, caller=ours, version=wire.PROTOCOL_VERSION):
        inward = Link(socket.create_connection(listener.getsockname()), 1, caller and caller.context(server=False))
        inward.version = version
        inward.send(frames.Hello(role=frames.LinkRole.STEPS, to="uid/a"))
        if caller is not ours:
            return inward.receive()
        onward = Link(following.accept()[0], 1, ours.context(server=True), server=True)
        assert onward.receive().to == "uid/b"
        onward.send(frames.Welcome() if welcome else frames.Refusal("epoch 1 is not loaded"))
        assert inward.receive() == frames.Welcome()
        return inward, onward

    yield manager, open_session
    manager.assign(Assignment(name="test", model=model))


def test_no_session_opens_before_every_worker_is_ready(worker):
    with pytest.raises(frames.LinkError, match="b: epoch 1 is not loaded"):
        worker[1](welcome=False)


def test_a_caller_without_this_cluster_s_certificate_is_turned_away(worker, tmp_path):
    trusting = credentials_in(tmp_path / "trusting")
    (trusting.folder / "ca.crt").write_bytes((tmp_path / "tls/ca.crt").read_bytes())
    for caller in (None, credentials_in(tmp_path / "other"), trusting):
        with pytest.raises((OSError, frames.LinkError)):
            worker[1](caller=caller)
    inward, onward = worker[1]()
    inward.send(frames.Ping())
    assert onward.receive() == frames.Ping()


def test_a_session_of_a_gateway_of_the_previous_protocol_keeps_to_that_protocol(worker):
    inward, onward = worker[1](version=wire.PREVIOUS_VERSION)
    inward.send(step_of(TOKENS))
    assert onward.version == wire.PREVIOUS_VERSION
    assert onward.receive().data.shape == (len(TOKENS), 512)


def test_the_cache_is_freed_even_while_the_next_worker_takes_nothing(worker):
    manager, open_session = worker
    inward, onward = open_session()
    for request in range(64):  # 16 MiB of activations, more than sockets buffer
        inward.send(step_of(TOKENS, request))
    eventually(lambda: manager.report().cache_pages > 8)
    inward.close()
    eventually(lambda: manager.report().cache_pages == 0, 10)
    onward.close()


def test_a_cache_that_another_gateway_filled_refuses_one_request_and_not_the_session(worker):
    (first, first_out), (second, second_out) = worker[1](), worker[1]()
    for request in range(CACHE // len(TOKENS)):
        first.send(step_of(TOKENS, request))
        first_out.receive()
    for position in (0, len(TOKENS)):
        second.send(step_of(TOKENS, position=position))
        assert second_out.receive().entries == (frames.BatchEntry(1, position, 0, fault=frames.NO_ROOM),)
    first.send(frames.Release(0))
    first_out.receive()
    second.send(step_of(TOKENS, 2))
    assert second_out.receive().entries == (frames.BatchEntry(2, 0, len(TOKENS)),)


@pytest.mark.parametrize(
    "step",
    [
        step_of(TOKENS * 256),
        step_of(TOKENS, position=5),
        step_of(np.ones((1, 512), np.float32)),
        frames.Step((frames.BatchEntry(1, 0, 64),) * 2, TOKENS),
    ],
)
def test_a_wrong_step_ends_its_session_and_not_the_worker(worker, step):
    inward, onward = worker[1]()
    inward.send(step)
    with pytest.raises(frames.LinkError):
        onward.receive()
    inward, onward = worker[1]()
    inward.send(step_of(TOKENS))
    assert onward.receive().data.shape == (len(TOKENS), 512)


def test_a_frame_at_the_size_limit_passes_and_one_byte_more_is_refused_unread(worker):
    inward, onward = worker[1]()
    start = wire.encode(frames.Ping(), 1)[:-4]
    inward._socket.sendall(start + wire.MAX_BODY_BYTES.to_bytes(4, "little") + bytes(wire.MAX_BODY_BYTES))
    assert onward.receive() == frames.Ping()
    onward.set_timeout(5)
    tracemalloc.start()
    try:
        inward._socket.sendall(start + (wire.MAX_BODY_BYTES + 1).to_bytes(4, "little"))
        with pytest.raises(frames.LinkError, match="67108865 bytes is over the limit of 67108864"):
            onward.receive()
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
