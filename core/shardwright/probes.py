"""Measuring delivery ratios and round trips with small datagrams, which nothing sends a second time.

Probes go in bursts of a known size. A burst of which nothing arrives is not counted: that is an outage, which shows as
silence, and a second of it must not pass for a lossy link.
"""

import asyncio
import hashlib
import random
import socket
import struct
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from shardwright.control import GATEWAY, Address, LinkReport, identity

WINDOW_SECONDS = 20
_BURST, _BURST_SECONDS = 10, 0.2
_NEIGHBOURS = 4  # on each side, so that up to nine workers all probe each other
_PACKET = struct.Struct("<8s8s8sBId")  # sender, receiver, the sender's machine, kind, burst, the time of sending
_PLAIN, _ASK, _ECHO = range(3)


@dataclass
class Window:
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


class Prober:
    def __init__(self, cluster_uid: str, member: str, sock: socket.socket) -> None:
        self._uid, self._member, self._socket = cluster_uid, member, sock
        self._tag = self._tag_of(member)
        self._machine = _machine_tag()
        self._peers: dict[bytes, tuple[str, tuple[str, int]]] = {}
        self._windows: dict[str, Window] = {}
        sock.setblocking(False)

    def _tag_of(self, member: str) -> bytes:
        return hashlib.sha256(identity(self._uid, member).encode()).digest()[:8]

    def aim(self, addresses: Mapping[str, Address]) -> None:
        peers = {}
        for name in peers_of(self._member, list(addresses)):
            if host := addresses[name].host:
                mapped = self._socket.family == socket.AF_INET6 and ":" not in host
                peers[self._tag_of(name)] = (name, (f"::ffff:{host}" if mapped else host, addresses[name].port))
        kept = {name for tag, (name, _) in peers.items() if self._peers.get(tag) == peers[tag]}
        self._peers, self._windows = peers, {name: self._windows[name] for name in kept & self._windows.keys()}

    def reports(self) -> dict[str, LinkReport]:
        now = time.monotonic()
        return {name: window.report(now) for name, window in self._windows.items()}

    def silence(self, member: str) -> float:
        """0 if it was never heard: the network may not pass UDP at all."""
        return time.monotonic() - self._windows[member].heard if member in self._windows else 0

    def workers_here(self) -> int:
        """How many workers share this machine's cores, this one included. Nodes of kind do, for instance."""
        return 1 + sum(window.same_machine for name, window in list(self._windows.items()) if name != GATEWAY)

    def _packet(self, receiver: bytes, kind: int, burst: int, sent_at: float) -> bytes:
        return _PACKET.pack(self._tag, receiver, self._machine, kind, burst, sent_at)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._socket, self._receive)
        burst = random.getrandbits(31)  # so that a restarted member does not repeat its numbers
        try:
            while True:
                burst += 1
                for tag, (_, address) in self._peers.items():
                    plain = self._packet(tag, _PLAIN, burst, 0)
                    with suppress(OSError):
                        self._socket.sendto(self._packet(tag, _ASK, burst, time.monotonic()), address)
                        for _ in range(_BURST - 1):
                            self._socket.sendto(plain, address)
                await asyncio.sleep(_BURST_SECONDS)
        finally:
            loop.remove_reader(self._socket)

    def _receive(self) -> None:
        with suppress(OSError):
            for _ in range(256):
                self._take(self._socket.recv(_PACKET.size + 1), time.monotonic())

    def _take(self, data: bytes, now: float) -> None:
        if len(data) != _PACKET.size:
            return
        sender, receiver, machine, kind, burst, sent_at = _PACKET.unpack(data)
        if receiver != self._tag or sender not in self._peers:
            return
        name, address = self._peers[sender]
        if name not in self._windows:
            self._windows[name] = Window(now, machine == self._machine)
        if kind != _ECHO:
            self._windows[name].add(burst, now)
        elif 0 <= now - sent_at < WINDOW_SECONDS:
            self._windows[name].trips.append(now - sent_at)
        if kind == _ASK:
            self._socket.sendto(self._packet(sender, _ECHO, burst, sent_at), address)
