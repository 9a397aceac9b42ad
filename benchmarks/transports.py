"""Ways to carry one token's frame over a link that loses 10% of packets each way: the mean time there and back."""

import select
import socket
import subprocess
import threading
import time
from contextlib import ExitStack

from benchmarks import network
from benchmarks.common import report
from shardwright.runtime.tcp import tune

SIZE, TRIPS, PORT = 720, 300, 8002  # a token of SmolLM2-135M on an Int8 link
RESEND_SECONDS = 0.01


class Copies:
    """Each frame goes on every connection, and the first to arrive counts."""

    def __init__(self, sockets):
        self._arrived = dict.fromkeys(sockets, 0)

    def send(self, number):
        for connection in self._arrived:
            connection.sendall(bytes(SIZE))

    def receive(self, number):
        while max(self._arrived.values()) < (number + 1) * SIZE:
            for connection in select.select(list(self._arrived), [], [])[0]:
                self._arrived[connection] += len(connection.recv(1 << 16))


class Parity:
    """Any two of three datagrams would give the frame. Only their arrival is acted out, with no encryption."""

    def __init__(self, sockets):
        (self._socket,), self._sent = sockets, None

    def send(self, number):
        self._sent = number
        for piece in range(3):
            self._socket.send(bytes([*divmod(number, 256), piece]) + bytes(SIZE // 2))

    def receive(self, number):
        pieces = set()
        while len(pieces) < 2:
            if select.select([self._socket], [], [], RESEND_SECONDS)[0]:
                high, low, piece = self._socket.recv(SIZE)[:3]
                pieces |= {piece} if high * 256 + low == number else set()
            elif self._sent is not None:
                self.send(self._sent)


def connections(count, tuned=False):
    with socket.create_server(("127.0.0.1", PORT)) as listener:
        pairs = [(socket.create_connection(listener.getsockname()), listener.accept()[0]) for _ in range(count)]
    for end in (end for pair in pairs for end in pair):
        tune(end) if tuned else end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return pairs


def datagrams():
    near, far = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
    far.bind(("127.0.0.1", PORT))
    near.connect(far.getsockname())
    far.connect(near.getsockname())
    return [(near, far)]


def measure(name, kind, pairs):
    near, far = map(kind, zip(*pairs, strict=True))

    def echo():
        for number in range(TRIPS):
            far.receive(number)
            far.send(number)
        for _ in range(5 * (kind is Parity)):  # nobody would ask for the last again
            far.send(TRIPS - 1)

    with ExitStack() as stack, network.losing([PORT], 10):
        for end in (end for pair in pairs for end in pair):
            stack.enter_context(end)
        (thread := threading.Thread(target=echo)).start()
        began = time.monotonic()
        for number in range(TRIPS):
            near.send(number)
            near.receive(number)
            time.sleep(0.005)  # a step
        report(name, f"{(time.monotonic() - began) / TRIPS * 1000 - 5:.1f} ms")
        thread.join()


def main():
    network.enter()
    with network.ethernet():
        measure("plain TCP", Copies, connections(1))
        measure("three raced copies", Copies, connections(3))
        measure("a lower floor, as links have", Copies, connections(1, tuned=True))
        measure("datagrams with parity", Parity, datagrams())
        route = "ip route replace local 127.0.0.1 dev lo table local rto_min 5ms"
        subprocess.run(route.split(), check=True)
        measure("a lower floor on the route", Copies, connections(1))


if __name__ == "__main__":
    main()
