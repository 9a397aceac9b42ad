"""Who may talk to real members, what their links show, and renewal while they serve."""

import os
import shutil
import signal
import socket
import ssl
import stat
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from cryptography import x509

from shardwright.api.plan import ReplicaPlan
from shardwright.protocol import frames, wire
from shardwright.protocol.control import Address, Assignment
from shardwright.runtime.tls import Credentials, operator_client_context
from shardwright_operator.certificates import LIFETIME_VARIABLE
from shardwright_worker.transport.link import Link
from tests.support import models
from tests.support.clients import counted_text, eventually
from tests.support.local import SharedServer, serve
from tests.support.manifests import manifest
from tests.support.relay import Relay

MAGIC = b"SHWR"


def model(shards, **spec):
    return manifest(models.download(), model={"maxSeqLen": 2048}, placement={"shardCount": shards}, **spec)


@pytest.fixture(scope="module")
def servers():
    with closing(SharedServer(model(2))) as encrypted, closing(SharedServer(model(1, encryption=False))) as plain:
        yield encrypted, plain


@pytest.fixture
def served(servers):
    return servers[0].get()


@pytest.fixture
def plain(servers):
    return servers[1].get()


def client(folder=None):
    """It accepts any server, so that it is the member that refuses."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if folder:
        context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    return context


def greet(worker, tls, epoch):
    hello = frames.Hello(role=frames.LinkRole.RESULTS, to=f"{worker.uid}/{worker.name}")
    with closing(Link(socket.create_connection(("127.0.0.1", worker.port), 30), epoch, tls)) as link:
        link.send(hello)
        return link.receive()


def next_assignment(served, ports):
    plan = ReplicaPlan.model_validate(served.status()["plan"]).bare()
    addresses = {name: Address(host="127.0.0.1", port=port) for name, port in ports.items()}
    plans = [plan.model_copy(update={"epoch": plan.epoch + 1})]
    return Assignment(name="test", model=plan.model, plans=plans, addresses=addresses)


def push(member, tls, assignment):
    return member.call(tls, "PUT", f"/assignment?to={member.uid}/{member.name}", assignment.to_json())


def test_only_a_member_of_this_cluster_can_send_a_frame(served, plain):
    worker, foreign = served.workers()[-1], plain.workers()[0].keys
    epoch = served.epoch()
    assert greet(worker, client(worker.keys / "gateway"), epoch) == frames.Welcome()
    for tls in (None, client(), client(foreign / "gateway"), client(foreign / "worker")):
        with pytest.raises(OSError):  # noqa: PT011
            greet(worker, tls, epoch)


def test_r7_other_versions_and_epochs_are_refused_at_the_handshake(served):
    worker, epoch = served.workers()[0], served.epoch()
    hello = frames.Hello(role=0, to=f"{worker.uid}/{worker.name}")
    tls = Credentials(worker.keys / "worker").context(server=False)
    other_version = bytearray(wire.encode(hello, epoch))
    struct.pack_into("<H", other_version, 4, wire.PROTOCOL_VERSION + 1)
    versions = f"{wire.PROTOCOL_VERSION + 1} and {wire.PROTOCOL_VERSION}"
    for data, cause in [
        (other_version, f"protocol versions {versions} cannot work together"),
        (wire.encode(hello, 99), "epoch 99 is not loaded"),
        (wire.encode(hello.model_copy(update={"to": "another/worker"}), epoch), "another worker"),
    ]:
        connection = tls.wrap_socket(socket.create_connection(("127.0.0.1", worker.port)))
        connection.sendall(data)
        with closing(Link(connection)) as link, pytest.raises(frames.LinkError, match=cause):
            link.receive()
    assert served.count(8) == counted_text(8)


def test_only_the_operator_can_push_a_plan_or_read_a_report(served, plain):
    for ours, theirs in ((served, plain), (plain, served)):
        assignment, foreign = next_assignment(ours, {}), theirs.workers()[0].keys
        epoch = ours.epoch()
        for member in (ours.workers()[0], ours.gateways()[0]):
            for tls in (None, client(), client(foreign / "operator")):
                with pytest.raises(OSError):  # noqa: PT011
                    push(member, tls, assignment)
                with pytest.raises(OSError):  # noqa: PT011
                    member.call(tls)
            for tls in (client(member.keys / "worker"), client(member.keys / "gateway")):
                refusal = (403, b"only the operator's certificate is accepted here\n")
                assert push(member, tls, assignment) == member.call(tls) == refusal
            assert member.report()["assignment"] != assignment.digest()

            url, http = f"http://127.0.0.1:{member.control_port}", ours.http
            answers = [http.get(f"{url}/{path}") for path in ("health", "metrics", "report", "docs")]
            answers.append(http.put(f"{url}/assignment?to={member.uid}/{member.name}", json=assignment.to_json()))
            assert [answer.status_code for answer in answers] == [200, 200, 404, 404, 404]
        assert ours.epoch() == epoch


def test_other_users_can_read_no_key_and_lost_files_come_back(served):
    worker = served.workers()[0]
    root = worker.keys.parent
    paths = [root, *(path for path in root.rglob("*") if not path.is_symlink())]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}
    secrets = [(worker.keys / "worker" / name).read_text().split("\n")[1] for name in ("tls.key", "probes.key")]
    assert not any(secret in " ".join(child.cmdline()) for child in served.children() for secret in secrets)

    gateway = client(worker.keys / "gateway")
    last, epoch = served.workers()[-1], served.epoch()
    shutil.rmtree(root / os.readlink(worker.keys))
    assert greet(last, gateway, epoch) == frames.Welcome()
    eventually((worker.keys / "worker/tls.key").exists)


@contextmanager
def through_relays(served):
    """Stands in for the operator, with a plan whose links all pass a relay. The model is of no use afterwards."""
    workers, gateways = served.workers(), served.gateways()
    relays = {worker.name: Relay(worker.port) for worker in workers}
    assignment = next_assignment(served, {name: relay.port for name, relay in relays.items()})
    served.process.send_signal(signal.SIGSTOP)
    try:
        for member in workers + gateways:
            assert push(member, operator_client_context(member.keys / "operator"), assignment)[0] == 200
        eventually(lambda: all(gateway.report().get("serving") == assignment.epoch for gateway in gateways))
        yield relays.values()
    finally:
        served.process.send_signal(signal.SIGCONT)
        for relay in relays.values():
            relay.close()


def test_a_capture_shows_frames_only_with_encryption_off(servers, served, plain, request):
    for server in servers:
        request.addfinalizer(server.close)

    def capture(served):
        with through_relays(served) as relays:
            assert served.count(8) == counted_text(8)
        return [bytes(stream) for relay in relays for stream in relay.streams if stream]

    assert all(stream.startswith(MAGIC) for stream in capture(plain) or [b""])
    streams = capture(served)
    assert max(map(len, streams)) > 40 * 576 * 2  # the prompt's activations are in it
    for stream in streams:
        assert MAGIC + wire.PROTOCOL_VERSION.to_bytes(2, "little") not in stream
        kinds, at = [], 0
        while at < len(stream):  # nothing but TLS records
            kinds.append(stream[at])
            at += 5 + int.from_bytes(stream[at + 3 : at + 5])
        assert kinds[0] == 22
        assert set(kinds[1:]) <= {20, 23}


@pytest.mark.slow
def test_renewal_under_load_fails_no_request():
    def authority():
        signed = x509.load_pem_x509_certificate((keys / "worker/tls.crt").read_bytes())
        return signed.issuer.rfc4514_string()

    def ask():
        answers = []
        while not done.is_set():
            answers.append(served.count(6))
        return answers

    with serve(model(2), env={LIFETIME_VARIABLE: "12"}) as served, ThreadPoolExecutor() as pool:
        last, done = served.workers()[-1], threading.Event()
        keys, resumed = last.keys, served.resumed()
        epoch = served.epoch()
        clients = [pool.submit(ask) for _ in range(4)]
        try:
            old, seen = client((keys / "gateway").resolve()), {authority()}
            renewing = Credentials(keys / "gateway")
            # New links and calls open throughout, as they would after a fault.
            while len(seen) < 3:
                assert greet(last, renewing.context(server=False), epoch) == frames.Welcome()
                assert last.report()["ready"] == [epoch]
                seen.add(authority())
                done.wait(0.1)
            with pytest.raises(OSError):  # noqa: PT011  # though it has not expired
                greet(last, old, epoch)
            assert served.resumed() == resumed
            os.kill(served.worker_pid(1), signal.SIGKILL)  # so that every link is made anew
            assert served.count(6) == counted_text(6)
        finally:
            done.set()
        for each in clients:
            assert set(each.result()) == {counted_text(6)}
        assert served.resumed() > resumed
