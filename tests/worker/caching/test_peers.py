"""Workers take weights from each other before they ask the hub, and lose little to a peer that fails."""

import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import pytest

from shardwright.protocol import frames, wire
from shardwright.protocol.control import Address
from shardwright.protocol.weight_transfer import (
    REQUESTS,
    PeerAnswer,
    RangesRequest,
    ReadRequest,
    packet,
    read_packet,
)
from shardwright.sources.peers import directory, peer
from shardwright.sources.peers.peer import Peer
from shardwright_worker.caching import peer_server
from shardwright_worker.transport.link import Link
from tests.support.clients import eventually
from tests.support.frames import credentials_in
from tests.support.nodes import LAYER_BYTES, MATRICES, MODEL, MODEL_BYTES, UID, order, weight_range

OTHER = MODEL.model_copy(update={"source": "hf://owner/other"})


@pytest.mark.parametrize("kind", ["tls", "plain", "a hub without ranges"])
def test_a_worker_takes_what_its_peers_have_and_caches_it(node, model_hub, credentials, kind):
    model_hub.honours_range = kind != "a hub without ranges"
    first, second, taker = (node(name, credentials=None if kind == "plain" else credentials) for name in "abc")
    first.fetch(order(0, 2))
    second.load(weight_range(2, 4))
    model_hub.reset()
    assert taker.load(weight_range(), peers=[first, second]).cached == [weight_range()]
    assert taker.read["peer"] >= MODEL_BYTES
    assert taker.read["source"] == 0
    assert first.store.peer_server.bytes_served + second.store.peer_server.bytes_served >= MODEL_BYTES


def test_the_hub_is_asked_for_only_what_no_peer_has(node, model_hub):
    giver, taker = node("a"), node("b")
    giver.fetch(order(1, 2), order(3, 4))
    taker.fetch(order(), peers=[giver])
    assert model_hub.tensor_bytes == MODEL_BYTES


def test_requantized_tensors_come_from_a_peer_as_they_are_run(node, model_hub):
    giver, taker = node("a"), node("b")
    giver.fetch(order(1, 2, "Int4"), order(2, 3))
    model_hub.reset()
    assert weight_range(1, 3, "Int4") in taker.load(weight_range(1, 3, "Int4"), peers=[giver]).cached
    assert (taker.requantized, model_hub.tensor_bytes) == (MATRICES, 0)
    assert LAYER_BYTES < taker.read["peer"] < 1.35 * LAYER_BYTES


def test_a_peer_serves_only_its_assigned_models_and_only_to_its_own_cluster(node, credentials, tmp_path):
    neighbour = node("b")
    neighbour.fetch(order(model=OTHER), model=OTHER)
    giver = node("a", cache=neighbour.cache)
    giver.fetch(order(0, 1))

    def offered(folder, caller=credentials, variant=""):
        with closing(Peer(f"{UID}/a", giver.address, caller)) as client:
            data = b"".join(client.read(ReadRequest(file=folder, variant=variant, start=0, end=8)))
            assert bool(data) == bool(client.ask(RangesRequest(file=folder, variant=variant)).ranges)
            return bool(data)

    folders = [path.name for path in giver.cache.glob("v1/*") if any(path.glob("0-*"))]
    own = {folder for model in giver.store._models() for folder, _ in model.small_files}
    assert {folder for folder in folders if offered(folder)} == own & set(folders)
    foreign, mine = min(set(folders) - own), min(own & set(folders))
    assert not offered(f"{mine}/../{foreign}")
    assert not offered(mine, variant=f"../{foreign}")
    assert not offered(mine, caller=None)
    assert not offered(mine, caller=credentials_in(tmp_path / "stranger"))
    giver.assign(model=OTHER)
    assert not offered(mine)


@pytest.mark.parametrize("request_bytes", [packet(b"{}"), packet(b'{"kind":"read"}'), b"\xfe" * 8, b"\xff" * 8])
def test_a_damaged_request_ends_its_link_and_not_the_worker(node, credentials, request_bytes):
    giver = node("a")
    giver.fetch(order(1, 2))
    link = Link.dial(giver.address, frames.Hello(role=frames.LinkRole.WEIGHTS, to=f"{UID}/a"), 0, 5, credentials)
    link.send_bytes(request_bytes)
    with closing(link), pytest.raises(frames.LinkError, match=r"damaged|over the limit"):
        link.receive()
    taker = node("b")
    taker.fetch(order(1, 2), peers=[giver])
    assert taker.read["peer"] >= LAYER_BYTES


@pytest.fixture
def bad_peer(credentials):
    """Makes a peer that fails in the given way. It counts the connections that it accepts."""

    def answer(sock, fault):
        with suppress(OSError), closing(Link(sock, tls=credentials.context(server=True), server=True)) as link:
            link.receive_any()
            if fault == "of the last release":
                link.version = wire.PREVIOUS_VERSION
                link.refuse("protocol versions 5 and 4 cannot work together; run one image")
                return
            link.send(frames.Welcome())
            while request := REQUESTS.validate_json(read_packet(link.read_exactly)):
                if not isinstance(request, ReadRequest):
                    link.send_bytes(packet(PeerAnswer(ranges=[(0, 2**40)])))
                elif fault == "empty-handed":
                    link.send_bytes(packet(b""))
                elif fault == "damaged":
                    link.send_bytes(packet(bytes(8))[:-1] + b"x")
                elif fault == "too generous":
                    link.send_bytes(packet(bytes(request.end - request.start + 1)))
                else:
                    for byte in packet(bytes(200)):
                        link.send_bytes(bytes([byte]))
                        time.sleep(0.05)

    def accept(listener, made, fault):
        with suppress(OSError):
            while True:
                threading.Thread(target=answer, args=(listener.accept()[0], fault), daemon=True).start()
                made.connections += 1

    with ExitStack() as stack:

        def make(fault):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
            made = SimpleNamespace(name="bad", connections=0)
            made.address = Address(host="127.0.0.1", port=listener.getsockname()[1])
            if fault == "not listening":
                listener.close()
            elif fault == "powered off":  # a full backlog drops each further SYN
                stack.enter_context(socket.create_connection(listener.getsockname()))
            elif fault != "frozen":
                listener.listen(64)
                threading.Thread(target=accept, args=(listener, made, fault), daemon=True).start()
            return made

        yield make


@pytest.mark.parametrize(
    "fault",
    [
        "not listening",
        "powered off",
        "frozen",
        "of the last release",
        "empty-handed",
        "damaged",
        "too generous",
        "slow",
    ],
)
def test_a_peer_that_fails_gives_way_to_the_hub(node, model_hub, bad_peer, monkeypatch, fault):
    for module in (peer, directory):
        monkeypatch.setattr(module, "ANSWER_SECONDS", 0.3)
    bad, taker = bad_peer(fault), node()
    taker.load(weight_range(), peers=[bad])
    assert (model_hub.tensor_bytes, taker.read["peer"]) == (MODEL_BYTES, 0)
    assert bad.connections <= (1 if fault == "of the last release" else 8)


@pytest.mark.parametrize("fault", ["powered off", "frozen"])
def test_a_lost_node_is_not_waited_for_when_another_has_the_weights(node, model_hub, bad_peer, monkeypatch, fault):
    giver, taker = node("a"), node("b")
    giver.fetch(order())
    for module, name in ((peer, "CONNECT_SECONDS"), (peer, "_BACKGROUND_SECONDS"), (directory, "ANSWER_SECONDS")):
        monkeypatch.setattr(module, name, 600)
    taker.load(weight_range(), peers=[bad_peer(fault), giver])
    assert model_hub.tensor_bytes == MODEL_BYTES


def test_a_peer_that_was_overdue_once_is_waited_for_again(node, model_hub, monkeypatch):
    monkeypatch.setattr(peer, "_OVERDUE_SECONDS", 0.05)
    giver, taker = node("a"), node("b")
    giver.fetch(order())
    taker.fetch(order(0, 1), peers=[giver])
    known = taker.store._context.peers._peers["a"]
    known.mark_overdue()
    eventually(lambda: not known.is_overdue, every=0.01)
    taker.fetch(order(), peers=[giver])
    assert model_hub.tensor_bytes == MODEL_BYTES


def test_damage_on_a_peers_disk_is_not_passed_on(node, model_hub):
    giver, taker = node("a"), node("b")
    giver.fetch(order())
    damaged = max(giver.cache.glob("v1/*/*-*"), key=lambda path: path.stat().st_size)
    data = bytearray(damaged.read_bytes())
    data[len(data) // 2] ^= 1
    damaged.write_bytes(data)
    model_hub.reset()
    taker.fetch(order(), peers=[giver])
    assert 0 < model_hub.tensor_bytes < len(data)
    for path in taker.cache.glob("v1/*/*-*"):
        start, end = map(int, path.name.split("-"))
        files = model_hub.repositories["owner/model"].iterdir()
        assert path.read_bytes()[: end - start] in [file.read_bytes()[start:end] for file in files]


@pytest.mark.slow
def test_a_peer_that_runs_steps_slows_a_load_and_holds_back_a_standby_order(node, model_hub, monkeypatch):
    monkeypatch.setattr(peer_server, "BYTES_PER_SECOND_WHILE_SERVING", 2 * LAYER_BYTES)
    monkeypatch.setattr(peer, "ANSWER_SECONDS", 0.8)
    giver, taker = node("a"), node("b")
    giver.fetch(order())
    model_hub.reset()
    giver.store.activity.idle_seconds = lambda: 0
    began = time.monotonic()
    taker.fetch(order(1, 2), peers=[giver])
    assert time.monotonic() - began > 0.35
    taken = taker.read["peer"]
    taker.assign(orders=[order(2, 3, standby=True)], peers=[giver])
    time.sleep(1)
    assert taker.read["peer"] == taken
    giver.store.activity.idle_seconds = lambda: 60
    taker.until(lambda report: report.fetched)
    assert model_hub.tensor_bytes == 0
