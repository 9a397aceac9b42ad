"""Probers on real sockets, whose datagrams the test carries between them, so that it can also drop and repeat them."""

import select
import socket
import time
from contextlib import ExitStack

import pytest

from shardwright.protocol.control import Address
from shardwright.runtime import bandwidth, probes

OURS = (b"new" * 8, b"old" * 8)


class Network:
    """Each prober has a public socket of the test's, as behind a router."""

    def __init__(self, stack):
        self.now, self.probers, self.carried = 1000.0, {}, []
        self._stack = stack

    def _socket(self):
        sock = self._stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        sock.bind(("127.0.0.1", 0))
        return sock

    def start(self, label, keys=OURS):
        """A label is a member's name, and after a slash what tells gateways apart."""
        public = self.probers[label][2] if label in self.probers else self._socket()
        own = self._socket()
        prober = probes.Prober("uid", label.partition("/")[0], own, lambda: keys)
        self.probers[label] = (prober, own, public)
        return prober

    def set_members(self, *labels):
        ports = {label.partition("/")[0]: self.probers[label][2].getsockname()[1] for label in labels}
        for prober, _, _ in self.probers.values():
            prober.set_members({name: Address(host="127.0.0.1", port=port) for name, port in ports.items()})

    def deliver(self, sender, receiver, data):
        prober, own, _ = self.probers[receiver]
        self.probers[sender][2].sendto(data, own.getsockname())
        select.select([own], [], [], 5)
        prober._receive()

    def run(self, bursts, passes=lambda sender, receiver: True):
        for _ in range(bursts):
            self.now += 0.2
            for prober, _, _ in self.probers.values():
                prober._send_bursts()
            self.carry(passes)

    def carry(self, passes):
        publics = {public: label for label, (_, _, public) in self.probers.items()}
        senders = {own.getsockname(): label for label, (_, own, _) in self.probers.items()}
        while waiting := select.select(publics, [], [], 0.001)[0]:
            data, source = waiting[0].recvfrom(9999)
            ends = senders.get(source), publics[waiting[0]]
            if ends[0]:
                self.carried.append((*ends, data))
                if passes(*ends):
                    self.deliver(*ends, data)

    def monotonic(self):
        self.now += 1e-6
        return self.now


@pytest.fixture
def network(monkeypatch):
    with ExitStack() as stack:
        monkeypatch.setattr(probes, "time", made := Network(stack))
        monkeypatch.setattr(bandwidth, "time", made)
        monkeypatch.setattr(probes, "arrival_time", lambda _: made.now)
        yield made


def ratio(prober, peer):
    report = prober.reports()[peer]
    return report.received / report.sent


def test_a_datagram_that_is_sent_again_changes_nothing(network):
    a, _ = network.start("a"), network.start("b")
    network.set_members("a", "b")
    network.run(20)
    network.run(5, lambda *_: False)  # these never arrived, so they are not known as repeats
    network.run(20)
    recorded = [data for sender, _, data in network.carried if sender == "b"]
    for data in recorded[::7]:  # part of a burst would look like loss
        network.deliver("b", "a", data)
    network.run(2)
    assert ratio(a, "b") == 1

    network.now += 5
    for data in recorded:
        network.deliver("b", "a", data)
    assert a.silence("b") > 5

    for restarted in "ab":
        network.start(restarted)
        network.set_members("a", "b")
        network.run(3)
        for data in recorded[::7]:
            network.deliver("b", "a", data)
        network.run(3)
        assert ratio(network.probers["a"][0], "b") == 1


def test_loss_is_measured_and_repeats_do_not_hide_it(network):
    a, _ = network.start("a"), network.start("b")
    network.set_members("a", "b")
    network.run(2)
    count = iter(range(10**6))
    arrived = []

    def passes(sender, _):
        if sender == "b" and next(count) % 5 == 0:
            return False
        arrived.append(network.carried[-1])
        return True

    for _ in range(30):
        network.run(1, passes)
        while arrived:
            network.deliver(*arrived.pop(0))
    assert ratio(a, "b") == pytest.approx(0.8, abs=0.02)


def test_a_datagram_that_is_changed_or_of_another_cluster_is_ignored(network):
    a, _, stranger = network.start("a"), network.start("b"), network.start("c", (b"x", b"y"))
    network.set_members("a", "b", "c")
    network.run(5)
    assert (a.reports().keys(), stranger.reports()) == ({"b"}, {})
    assert {receiver for sender, receiver, _ in network.carried if sender == "c"} == {"a", "b"}

    network.run(1, lambda *_: False)
    fresh = [data for *ends, data in network.carried if ends == ["b", "a"]][-1]
    network.now += 5
    for at in range(len(fresh) - 32):
        network.deliver("b", "a", fresh[:at] + bytes([fresh[at] ^ 1]) + fresh[at + 1 :])
    for data in (fresh[:-1], fresh + b"\0", b"\0"):
        network.deliver("b", "a", data)
    assert a.silence("b") > 5
    network.deliver("b", "a", fresh)
    assert a.silence("b") < 1


def test_members_one_renewal_apart_hear_each_other(network):
    a, b = network.start("a", (b"newer", OURS[0])), network.start("b")
    network.set_members("a", "b")
    network.run(5)
    assert ratio(a, "b") == ratio(b, "a") == 1


def test_all_gateways_notice_silence_and_only_the_one_in_charge_is_measured(network):
    worker, first, second = map(network.start, ("w", "gateway/1", "gateway/2"))
    network.set_members("w", "gateway/1")
    count = iter(range(10**6))
    network.run(20, lambda *ends: "gateway/2" not in ends or next(count) % 3)
    assert ratio(worker, "gateway") == ratio(first, "w") == 1
    assert second.reports()["w"].silent_seconds < 0.5

    network.run(10, lambda *ends: "gateway/1" not in ends)
    assert worker.silence("gateway") > 1.9
    network.run(15, lambda sender, _: sender != "w")
    assert second.silence("w") == pytest.approx(3, abs=0.25)
    assert first.silence("w") > 3


@pytest.mark.parametrize("megabits", [50, 1000])
def test_trains_measure_the_bandwidth_and_leave_the_other_figures_alone(network, megabits):
    a, b = network.start("a-1"), network.start("b-1")
    network.set_members("a-1", "b-1")

    def takes_its_time(sender, receiver):
        if (size := len(network.carried[-1][2])) > 1000:
            network.now += 8 * size / (megabits * 1e6)
        return True

    network.run(12)
    before = b.reports()["a-1"]
    trains = []
    for _ in range(2 * bandwidth.FIRST_TRAINS):
        network.carried.clear()
        a._send_train()
        network.carry(takes_its_time)
        trains += [data for _, _, data in network.carried]
        network.run(1)
    for data in (data for data in trains if len(data) < 1000):  # heads and tails again, with no time between them
        network.deliver("a-1", "b-1", data)
    after = b.reports()["a-1"]
    assert before.bytes_per_second is None
    assert after.bytes_per_second == pytest.approx(megabits * 1e6 / 8, rel=0.15)  # a look at the clock takes 1 us
    assert (after.round_trip_microseconds, after.received) == (before.round_trip_microseconds, after.sent)
    padding = sum(len(data) for data in trains if len(data) > 1000)
    assert padding == bandwidth.FIRST_TRAINS * bandwidth.TRAIN_BYTES  # the next is due only much later


class HeldUp:
    """A prober's socket that loses 5 ms after each head, or each padding, as to a thread that has the interpreter."""

    def __init__(self, network, sock, after):
        self._network, self._socket, self._after = network, sock, after

    def sendto(self, data, address):
        self._socket.sendto(data, address)
        self._wait("padding" if len(data) > 1000 else "head")

    def sendmsg(self, *arguments):
        self._socket.sendmsg(*arguments)
        self._wait("padding")

    def _wait(self, sent):
        self._network.carry(lambda *_: True)
        if sent == self._after:
            self._network.now += 0.005


def send_trains(network, prober, attempts, held_up_after=None):
    """Returns the bytes of padding that were sent."""
    own = prober._socket
    network.carried.clear()
    for _ in range(attempts):
        prober._socket = HeldUp(network, own, held_up_after)
        prober._send_train()
        prober._socket = own
        network.run(1)
    return sum(len(data) for _, _, data in network.carried if len(data) > 1000)


@pytest.mark.parametrize("after", ["head", "padding"])
def test_a_busy_sender_does_not_pass_for_a_slow_link_which_is_measured_once_it_is_free(network, after):
    a, b = network.start("a-1"), network.start("b-1")
    network.set_members("a-1", "b-1")
    network.run(2)
    send_trains(network, a, bandwidth.FIRST_TRAINS, held_up_after=after)
    assert b.reports()["a-1"].bytes_per_second is None
    send_trains(network, a, bandwidth.FIRST_TRAINS)
    assert b.reports()["a-1"].bytes_per_second > 1e9 / 8


def test_a_sender_that_is_always_held_up_stops_sending_padding_every_second(network):
    a, _ = network.start("a-1"), network.start("b-1")
    network.set_members("a-1", "b-1")
    network.run(2)
    padding = send_trains(network, a, bandwidth.QUICK_ATTEMPTS + 10, held_up_after="padding")
    assert padding == bandwidth.QUICK_ATTEMPTS * bandwidth.TRAIN_BYTES


def test_a_datagram_s_time_is_that_of_its_arrival_and_not_of_its_reading():
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        bandwidth.prepare_for_trains(sock)
        sock.bind(("127.0.0.1", 0))
        sock.sendto(b"x", sock.getsockname())
        ancillary = sock.recvmsg(1, bandwidth.TIMESTAMP_BYTES)[1]
    assert bandwidth.arrival_time(ancillary) == bandwidth.arrival_time(ancillary) == pytest.approx(time.time(), abs=60)
