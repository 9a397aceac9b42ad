"""The UDP probes that measure each link's delivery ratio, round trip and bandwidth. Nothing retransmits them.

Probes go in bursts of a known size. A burst of which nothing arrives is not counted: that is an outage, which shows as
silence, and a second of it must not pass for a lossy link.

Each datagram is signed with a key of its InferenceCluster. A member also asks each peer for echoes, which say what
process is at that address and how far its bursts have come. Only later bursts of that process count, and each datagram
once, so one that is sent again changes nothing, whatever the clocks say.
"""

import asyncio
import hashlib
import hmac
import secrets
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.api.plan import ReplicaPlan
from shardwright.protocol.control import GATEWAY, Address, LinkReport, identity
from shardwright.runtime.bandwidth import TIMESTAMP_BYTES, Trains, arrival_time, prepare_for_trains, send_train

WINDOW_SECONDS = 20
_BURST_SIZE = 10
_BURST_SECONDS = 0.2
_NEIGHBOURS = 4  # on each side, so that up to nine workers all probe each other
# Workers send bursts only to the gateway in charge. The others hear nothing but echoes, so they request more of them.
_ECHO_REQUESTS_WITHOUT_BURSTS = 4
_BURSTS_PER_TRAIN = 5
_OPEN_BURSTS = 10  # how many may still be arriving
_DATAGRAMS_PER_READ = 256  # so that a flood cannot hold the event loop
_PACKET = struct.Struct("<8s8s8s8sBBQd")
_SIGNATURE_BYTES = 16
_DATAGRAM_BYTES = _PACKET.size + 2 * _SIGNATURE_BYTES  # signed with two keys, since a peer may have only one of them
_BURST_PROBE, _ECHO_REQUEST, _ECHO_REPLY, _TRAIN_HEAD, _TRAIN_TAIL = range(5)


class _ProbePacket(NamedTuple):
    """The signed part of a datagram."""

    sender: bytes
    process: bytes  # the sender's: random, since several gateways share a name and a worker may restart
    machine: bytes
    receiver: bytes  # a member in an echo request or a train, and otherwise a process
    kind: int
    position: int  # in its burst
    burst: int  # the sender's latest
    requested_at: float  # by the clock of the one who requests the echo


@dataclass
class ProbeWindow:
    """The probes that have arrived from one peer in the last WINDOW_SECONDS."""

    last_heard: float
    same_machine: bool = False
    bursts: dict[int, tuple[float, int]] = field(default_factory=dict)  # when each began, and how many probes came
    round_trips: deque[float] = field(default_factory=lambda: deque(maxlen=int(WINDOW_SECONDS / _BURST_SECONDS)))
    trains: Trains = field(default_factory=Trains)

    def add(self, burst: int, now: float) -> None:
        """Count one probe, and forget the bursts that have left the window."""
        self.last_heard = now
        began, count = self.bursts.get(burst, (now, 0))
        self.bursts[burst] = (began, min(count + 1, _BURST_SIZE))
        while self.bursts:
            oldest = next(iter(self.bursts))
            oldest_began, _ = self.bursts[oldest]
            if oldest_began >= now - WINDOW_SECONDS:
                break
            del self.bursts[oldest]

    def report(self, now: float) -> LinkReport:
        # A burst that has only just begun may still be arriving.
        counts = [count for began, count in self.bursts.values() if _BURST_SECONDS < now - began <= WINDOW_SECONDS]
        round_trip = None
        if len(self.round_trips) >= _BURST_SIZE:
            # The least is the link's own delay; the rest waited for a busy peer.
            round_trip = max(int(min(self.round_trips) * 1e6), 1)
        return LinkReport(
            sent=len(counts) * _BURST_SIZE,
            received=sum(counts),
            silent_seconds=now - self.last_heard,
            round_trip_microseconds=round_trip,
            bytes_per_second=self.trains.bytes_per_second,
        )


@dataclass
class _ProbedPeer:
    """Another member that this one probes, with the state that tells its new datagrams from replayed ones."""

    name: str
    address: tuple[str, int]
    last_echoed: float  # replies to echo requests up to this time are ignored
    process: bytes | None = None
    window: ProbeWindow | None = None
    latest_burst: int = 0  # bursts up to this one are ignored, unless they are open
    open_bursts: dict[int, set[int]] = field(default_factory=dict)  # the positions that have arrived of each
    last_burst_probe: float = float("-inf")

    def on_echo_reply(self, packet: _ProbePacket, same_machine: bool, now: float) -> None:
        round_trip = now - packet.requested_at
        if packet.requested_at <= self.last_echoed or round_trip > WINDOW_SECONDS:
            return
        if not self.window or packet.process != self.process:
            self.process = packet.process
            self.window = ProbeWindow(now, same_machine)
            self.latest_burst = 0
            self.open_bursts = {}
        self.last_echoed = packet.requested_at
        self.latest_burst = max(self.latest_burst, packet.burst)
        self.window.last_heard = now
        self.window.round_trips.append(round_trip)

    def on_train_probe(self, packet: _ProbePacket, arrived_at: float) -> None:
        if self.window and packet.process == self.process:
            trains = self.window.trains
            (trains.on_head if packet.kind == _TRAIN_HEAD else trains.on_tail)(packet.burst, arrived_at)

    def on_burst_probe(self, packet: _ProbePacket, now: float) -> None:
        if not self.window or packet.process != self.process:
            return
        if packet.burst > self.latest_burst:
            self.latest_burst = packet.burst
            self.open_bursts[packet.burst] = set()
            if len(self.open_bursts) > _OPEN_BURSTS:
                del self.open_bursts[next(iter(self.open_bursts))]
        arrived = self.open_bursts.get(packet.burst)
        if arrived is not None and packet.position not in arrived:
            arrived.add(packet.position)
            self.window.add(packet.burst, now)
            self.last_burst_probe = now


def peers_of(member: str, members: list[str], plans: Iterable[ReplicaPlan] = ()) -> list[str]:
    """Return whom a member probes.

    A gateway probes every worker. A worker probes the gateway, those that a plan links it to, and its nearest
    neighbours in the list, whose links show which end of a lossy one is to blame.
    """
    workers = [name for name in members if name != GATEWAY]
    if member == GATEWAY:
        return workers
    if member not in workers:
        return []
    own_index = workers.index(member)
    linked = {worker for plan in plans for worker in _linked_workers(member, plan)}
    peers = []
    for index, name in enumerate(workers):
        distance = abs(index - own_index)
        if name in linked or 0 < min(distance, len(workers) - distance) <= _NEIGHBOURS:  # the list wraps around
            peers.append(name)
    if GATEWAY in members:
        peers.append(GATEWAY)
    return peers


def _linked_workers(worker: str, plan: ReplicaPlan) -> set[str]:
    """Return the workers that this one sends activations to, or receives them from."""
    own = plan.shard(worker)
    if own is None:
        return set()
    senders = [group[0] for group in plan.groups if own in plan.receivers(group[0])]
    return {shard.worker for shard in [*senders, *plan.receivers(own)]}


def _machine_tag() -> bytes:
    """Return a tag that is the same in every container on one kernel."""
    name = socket.gethostname().encode()
    with suppress(OSError):
        name = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return hashlib.sha256(name).digest()[:8]


def _signature(key: bytes, body: bytes) -> bytes:
    return hashlib.blake2s(body, key=key, digest_size=_SIGNATURE_BYTES).digest()


class Prober:
    """A member's end of the probes: it sends them to its peers, and measures those that arrive."""

    def __init__(
        self, cluster_uid: str, member: str, sock: socket.socket, keys: Callable[[], tuple[bytes, bytes]]
    ) -> None:
        self._cluster_uid = cluster_uid
        self._member = member
        self._socket = sock
        self._read_keys = keys
        self._keys = keys()
        self._tag = self._tag_of(member)
        self._process = secrets.token_bytes(8)
        self._machine = _machine_tag()
        self._burst = 0
        self._peers: dict[bytes, _ProbedPeer] = {}
        sock.setblocking(False)
        prepare_for_trains(sock)

    def _tag_of(self, member: str) -> bytes:
        return hashlib.sha256(identity(self._cluster_uid, member).encode()).digest()[:8]

    def set_members(self, addresses: Mapping[str, Address], plans: Iterable[ReplicaPlan] = ()) -> None:
        """Choose the peers from these members. One whose address has not changed keeps its measurements."""
        peers = {}
        for name in peers_of(self._member, list(addresses), plans):
            host = addresses[name].host
            if not host:
                continue
            if self._socket.family == socket.AF_INET6 and ":" not in host:
                host = f"::ffff:{host}"  # a dual-stack socket takes IPv4 addresses only in this form
            address = (host, addresses[name].port)
            tag = self._tag_of(name)
            peer = self._peers.get(tag)
            if peer is None or peer.address != address:
                peer = _ProbedPeer(name, address, time.monotonic())
            peers[tag] = peer
        self._peers = peers

    def _windows(self) -> dict[str, ProbeWindow]:
        return {peer.name: peer.window for peer in self._peers.values() if peer.window}

    def reports(self) -> dict[str, LinkReport]:
        now = time.monotonic()
        return {name: window.report(now) for name, window in self._windows().items()}

    def silence(self, member: str) -> float:
        """Return the seconds since a member was last heard, or 0 if it never was: the network may pass no UDP."""
        window = self._windows().get(member)
        return time.monotonic() - window.last_heard if window else 0

    def is_own(self, address: Address) -> bool:
        """Say whether an address is this process's. Gateways share a name, so only that tells them apart."""
        if not address.host or address.port != self._socket.getsockname()[1]:
            return False
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as trial:
            trial.bind((address.host, 0))
            return True
        return False

    def colocated_workers(self) -> int:
        """Count the workers that share this machine's cores, this one included. Nodes of kind do, for instance."""
        others = [name for name, window in self._windows().items() if window.same_machine and name != GATEWAY]
        return 1 + len(others)

    async def run(self) -> None:
        """Send and receive probes until cancelled."""
        loop = asyncio.get_running_loop()
        loop.add_reader(self._socket, self._receive)
        try:
            while True:
                self._send_bursts()
                await asyncio.sleep(_BURST_SECONDS / 2)
                if self._burst % _BURSTS_PER_TRAIN == 0:  # between two bursts, so that it queues behind neither
                    self._send_train()
                await asyncio.sleep(_BURST_SECONDS / 2)
        finally:
            loop.remove_reader(self._socket)

    def _send_bursts(self) -> None:
        self._burst += 1
        self._keys = self._read_keys()
        for tag, peer in self._peers.items():
            sends_bursts = time.monotonic() - peer.last_burst_probe < 5 * _BURST_SECONDS
            echo_requests = 1 if sends_bursts else _ECHO_REQUESTS_WITHOUT_BURSTS
            with suppress(OSError):
                for _ in range(echo_requests):
                    self._send(peer.address, tag, _ECHO_REQUEST, requested_at=time.monotonic())
                if peer.process:
                    for position in range(_BURST_SIZE):
                        self._send(peer.address, peer.process, _BURST_PROBE, position)

    def _send_train(self) -> None:
        """Let one other worker measure the bandwidth. Only activations are large enough for that to matter."""
        now = time.monotonic()
        due = [
            (tag, peer.address, peer.window.trains)
            for tag, peer in self._peers.items()
            if GATEWAY not in (self._member, peer.name)
            and peer.window
            and now - peer.window.last_heard < _BURSTS_PER_TRAIN * _BURST_SECONDS
            and peer.window.trains.is_due(now)
        ]
        if due:
            tag, address, trains = secrets.choice(due)  # so that the workers do not all send to one at once
            head, tail = self._signed(tag, _TRAIN_HEAD), self._signed(tag, _TRAIN_TAIL)
            trains.on_attempt(now, is_whole=send_train(self._socket, address, head, tail))

    def _send(self, address: Any, receiver: bytes, kind: int, position: int = 0, requested_at: float = 0) -> None:
        self._socket.sendto(self._signed(receiver, kind, position, requested_at), address)

    def _signed(self, receiver: bytes, kind: int, position: int = 0, requested_at: float = 0) -> bytes:
        body = _PACKET.pack(
            self._tag, self._process, self._machine, receiver, kind, position, self._burst, requested_at
        )
        return body + b"".join(_signature(key, body) for key in self._keys)

    def _receive(self) -> None:
        with suppress(OSError):  # usually because nothing more has arrived
            for _ in range(_DATAGRAMS_PER_READ):
                # One more byte, to notice a longer datagram.
                data, ancillary, _flags, source = self._socket.recvmsg(_DATAGRAM_BYTES + 1, TIMESTAMP_BYTES)
                self._on_datagram(data, source, time.monotonic(), ancillary)

    def _on_datagram(self, data: bytes, source: Any, now: float, ancillary: list[tuple[int, int, bytes]]) -> None:
        if len(data) != _DATAGRAM_BYTES or not self._is_signed(data):
            return
        packet = _ProbePacket(*_PACKET.unpack_from(data))
        if packet.kind == _ECHO_REQUEST and packet.receiver == self._tag:
            self._send(source, packet.process, _ECHO_REPLY, requested_at=packet.requested_at)
            return
        peer = self._peers.get(packet.sender)
        if peer and packet.kind in (_TRAIN_HEAD, _TRAIN_TAIL) and packet.receiver == self._tag:
            peer.on_train_probe(packet, arrival_time(ancillary))
            return
        if peer is None or packet.receiver != self._process:
            return
        if packet.kind == _ECHO_REPLY:
            peer.on_echo_reply(packet, packet.machine == self._machine, now)
        else:
            peer.on_burst_probe(packet, now)

    def _is_signed(self, data: bytes) -> bool:
        body = data[: _PACKET.size]
        given = (data[_PACKET.size : -_SIGNATURE_BYTES], data[-_SIGNATURE_BYTES:])
        expected = (_signature(key, body) for key in self._keys)
        return any(hmac.compare_digest(ours, theirs) for ours in expected for theirs in given)
