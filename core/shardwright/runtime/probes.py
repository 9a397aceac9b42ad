"""Measuring delivery ratios and round trips with small datagrams, which nothing sends a second time.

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
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.protocol.control import GATEWAY, Address, LinkReport, identity

WINDOW_SECONDS = 20
_BURST, _BURST_SECONDS = 10, 0.2
_NEIGHBOURS = 4  # on each side, so that up to nine workers all probe each other
_MORE_ASKS = 4  # of a peer that sends no bursts, as to all gateways but the one in charge: echoes are all that is heard
_OPEN_BURSTS = 10  # how many may still be arriving
_PACKET = struct.Struct("<8s8s8s8sBBQd")
_SIGNATURE_BYTES = 16
_DATAGRAM_BYTES = _PACKET.size + 2 * _SIGNATURE_BYTES  # signed with two keys, since a peer may have only one of them
_PLAIN, _ASK, _ECHO = range(3)


class _Packet(NamedTuple):
    sender: bytes
    process: bytes  # the sender's: random, since several gateways share a name and a worker may restart
    machine: bytes
    receiver: bytes  # a member in an ask, and otherwise a process
    kind: int
    place: int  # in its burst
    burst: int  # the sender's latest
    asked_at: float  # by the clock of the one who asks


@dataclass
class ProbeWindow:
    """What has arrived from one peer."""

    heard: float
    same_machine: bool = False
    bursts: dict[int, tuple[float, int]] = field(default_factory=dict)  # when each began, and how many came
    trips: deque[float] = field(default_factory=lambda: deque(maxlen=int(WINDOW_SECONDS / _BURST_SECONDS)))

    def add(self, burst: int, now: float) -> None:
        self.heard = now
        began, count = self.bursts.get(burst, (now, 0))
        self.bursts[burst] = (began, min(count + 1, _BURST))
        while self.bursts[oldest := next(iter(self.bursts))][0] < now - WINDOW_SECONDS:
            del self.bursts[oldest]
            if not self.bursts:
                break

    def report(self, now: float) -> LinkReport:
        whole = [count for began, count in self.bursts.values() if _BURST_SECONDS < now - began <= WINDOW_SECONDS]
        # The least is the link's own delay; the rest waited for a busy peer.
        trip = max(int(min(self.trips) * 1e6), 1) if len(self.trips) >= _BURST else None
        return LinkReport(
            sent=len(whole) * _BURST, received=sum(whole), silent_seconds=now - self.heard, round_trip_microseconds=trip
        )


@dataclass
class _Peer:
    name: str
    address: tuple[str, int]
    answered: float  # no echo of an ask up to this time is news
    process: bytes | None = None
    window: ProbeWindow | None = None
    burst: int = 0  # no other burst up to this one is news
    arrived: dict[int, set[int]] = field(default_factory=dict)  # of those that may still be arriving
    probed: float = float("-inf")

    def take_echo(self, packet: _Packet, same_machine: bool, now: float) -> None:
        if packet.asked_at <= self.answered or now - packet.asked_at > WINDOW_SECONDS:
            return
        if not self.window or packet.process != self.process:
            self.process, self.window, self.burst, self.arrived = packet.process, ProbeWindow(now, same_machine), 0, {}
        self.answered, self.burst, self.window.heard = packet.asked_at, max(self.burst, packet.burst), now
        self.window.trips.append(now - packet.asked_at)

    def take_plain(self, packet: _Packet, now: float) -> None:
        if not self.window or packet.process != self.process:
            return
        if packet.burst > self.burst:
            self.burst, self.arrived[packet.burst] = packet.burst, set()
            if len(self.arrived) > _OPEN_BURSTS:
                del self.arrived[next(iter(self.arrived))]
        if (places := self.arrived.get(packet.burst)) is not None and packet.place not in places:
            places.add(packet.place)
            self.window.add(packet.burst, now)
            self.probed = now


def peers_of(member: str, members: list[str]) -> list[str]:
    workers = [name for name in members if name != GATEWAY]
    if member == GATEWAY:
        return workers
    if member not in workers:
        return []
    apart = {name: abs(index - workers.index(member)) for index, name in enumerate(workers)}
    near = [name for name, steps in apart.items() if steps and min(steps, len(workers) - steps) <= _NEIGHBOURS]
    return near + [GATEWAY] * (GATEWAY in members)


def _machine_tag() -> bytes:
    """The same in every container on one kernel."""
    name = socket.gethostname().encode()
    with suppress(OSError):
        name = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    return hashlib.sha256(name).digest()[:8]


def _signature(key: bytes, body: bytes) -> bytes:
    return hashlib.blake2s(body, key=key, digest_size=_SIGNATURE_BYTES).digest()


class Prober:
    def __init__(
        self, cluster_uid: str, member: str, sock: socket.socket, keys: Callable[[], tuple[bytes, bytes]]
    ) -> None:
        self._uid, self._member, self._socket = cluster_uid, member, sock
        self._read_keys, self._keys = keys, keys()
        self._tag, self._process, self._machine = self._tag_of(member), secrets.token_bytes(8), _machine_tag()
        self._burst = 0
        self._peers: dict[bytes, _Peer] = {}
        sock.setblocking(False)

    def _tag_of(self, member: str) -> bytes:
        return hashlib.sha256(identity(self._uid, member).encode()).digest()[:8]

    def aim(self, addresses: Mapping[str, Address]) -> None:
        peers = {}
        for name in peers_of(self._member, list(addresses)):
            if host := addresses[name].host:
                mapped = self._socket.family == socket.AF_INET6 and ":" not in host
                tag, address = self._tag_of(name), (f"::ffff:{host}" if mapped else host, addresses[name].port)
                known = self._peers.get(tag)
                peers[tag] = known if known and known.address == address else _Peer(name, address, time.monotonic())
        self._peers = peers

    def _windows(self) -> dict[str, ProbeWindow]:
        return {peer.name: peer.window for peer in self._peers.values() if peer.window}

    def reports(self) -> dict[str, LinkReport]:
        now = time.monotonic()
        return {name: window.report(now) for name, window in self._windows().items()}

    def silence(self, member: str) -> float:
        """0 if it was never heard: the network may not pass UDP at all."""
        window = self._windows().get(member)
        return time.monotonic() - window.heard if window else 0

    def workers_here(self) -> int:
        """How many workers share this machine's cores, this one included. Nodes of kind do, for instance."""
        return 1 + sum(window.same_machine for name, window in self._windows().items() if name != GATEWAY)

    def _send(self, address: Any, receiver: bytes, kind: int, place: int = 0, asked_at: float = 0) -> None:
        body = _PACKET.pack(self._tag, self._process, self._machine, receiver, kind, place, self._burst, asked_at)
        self._socket.sendto(body + b"".join(_signature(key, body) for key in self._keys), address)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._socket, self._receive)
        try:
            while True:
                self._send_bursts()
                await asyncio.sleep(_BURST_SECONDS)
        finally:
            loop.remove_reader(self._socket)

    def _send_bursts(self) -> None:
        self._burst, self._keys = self._burst + 1, self._read_keys()
        for tag, peer in self._peers.items():
            with suppress(OSError):
                for _ in range(1 if time.monotonic() - peer.probed < 5 * _BURST_SECONDS else _MORE_ASKS):
                    self._send(peer.address, tag, _ASK, asked_at=time.monotonic())
                if peer.process:
                    for place in range(_BURST):
                        self._send(peer.address, peer.process, _PLAIN, place)

    def _receive(self) -> None:
        with suppress(OSError):
            for _ in range(256):
                self._take(*self._socket.recvfrom(_DATAGRAM_BYTES + 1), time.monotonic())

    def _take(self, data: bytes, source: Any, now: float) -> None:
        if len(data) != _DATAGRAM_BYTES or not self._is_signed(data):
            return
        packet = _Packet._make(_PACKET.unpack_from(data))
        if packet.kind == _ASK and packet.receiver == self._tag:
            self._send(source, packet.process, _ECHO, asked_at=packet.asked_at)
        elif packet.receiver == self._process and (peer := self._peers.get(packet.sender)):
            if packet.kind == _ECHO:
                peer.take_echo(packet, packet.machine == self._machine, now)
            else:
                peer.take_plain(packet, now)

    def _is_signed(self, data: bytes) -> bool:
        body, given = data[: _PACKET.size], (data[_PACKET.size : -_SIGNATURE_BYTES], data[-_SIGNATURE_BYTES:])
        expected = (_signature(key, body) for key in self._keys)
        return any(hmac.compare_digest(ours, theirs) for ours in expected for theirs in given)
