"""A network namespace of our own, whose loopback can lose or delay the packets of some ports."""

import os
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import contextmanager

import psutil

_INSIDE = "SHARDWRIGHT_BENCHMARK_NAMESPACE"
_NETFILTER, _VERDICT, _CONFIGURE = 12, 0x301, 0x302


def _run(command, **options):
    subprocess.run(command.split(), check=True, text=True, **options)


def enter():
    """Starts this program again in a new namespace. Nothing can be downloaded from then on."""
    if not os.environ.get(_INSIDE):
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        sys.stdout.flush()
        os.execvpe("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]], os.environ | {_INSIDE: "1"})
    assert set(psutil.net_io_counters(pernic=True)) <= {"lo", "sit0", "tunl0"}, "this is not a new namespace"
    _run("ip link set lo up")


def is_inside():
    return bool(os.environ.get(_INSIDE))


def ports_of(pid):
    """Those that it is reached on, with TCP or UDP."""
    sockets = psutil.Process(pid).net_connections()
    return sorted({s.laddr.port for s in sockets if s.status == "LISTEN" or s.type == socket.SOCK_DGRAM})


@contextmanager
def ethernet():
    """Packets as small as on a wire. Connections that are already open keep their large ones."""
    _run("ip link set lo mtu 1500 gso_max_segs 1")
    try:
        yield
    finally:
        _run("ip link set lo mtu 65536 gso_max_segs 65535")


@contextmanager
def losing(ports, percent):
    """On arrival, since TCP is told of a packet that is dropped on its way out."""
    listed = ", ".join(map(str, ports))
    rules = [f"th {end} {{ {listed} }} numgen random mod 100 < {percent} drop" for end in ("sport", "dport")]
    chain = "\n".join(["type filter hook input priority 0;", *rules])
    _run("nft -f -", input=f"table ip loss {{\nchain arriving {{\n{chain}\n}}\n}}\n")
    try:
        yield
    finally:
        _run("nft delete table ip loss")


@contextmanager
def delaying(ports, seconds):
    """Through a netfilter queue, which more kernels have than netem."""
    rule = f"INPUT -p tcp -m multiport --ports {','.join(map(str, ports))} -j NFQUEUE --queue-num 0 --queue-bypass"
    done = threading.Event()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETFILTER) as queue:
        _tell(queue, _CONFIGURE, 1, struct.pack(">BBH", 1, 0, 0))  # bind
        _tell(queue, _CONFIGURE, 2, struct.pack(">IB3x", 0, 1))  # no contents
        holder = threading.Thread(target=_hold, args=(queue, seconds, done))
        holder.start()
        try:
            _run(f"iptables -A {rule}")
            yield
        finally:
            subprocess.run(f"iptables -D {rule}".split(), check=False)
            done.set()
            holder.join()


def _tell(queue, kind, attribute, value):
    queue.send(struct.pack("=IHHII4xHH", 24 + len(value), kind, 1, 0, 0, 4 + len(value), attribute) + value)


def _hold(queue, seconds, done):
    held = deque()
    while held or not done.is_set():
        if select.select([queue], [], [], max(held[0][0] - time.monotonic(), 0) if held else 0.1)[0]:
            held.append((time.monotonic() + seconds, queue.recv(4096)[24:28]))  # the packet's id
        while held and held[0][0] <= time.monotonic():
            _tell(queue, _VERDICT, 2, struct.pack(">I", 1) + held.popleft()[1])  # accept
