"""The TCP socket options of a link."""

import socket
import sys
from contextlib import suppress

# These options came with Linux 6.15, and Python has no names for them yet.
_TCP_RTO_MIN_US = 45
_TCP_DELACK_MAX_US = 46
# The kernel refuses less than two of its ticks, so these are set in order and the last that it accepts stays.
_TIMER_MICROSECONDS = (20_000, 5_000)


def tune(sock: socket.socket) -> None:
    """Make a socket send at once, retransmit soon, and notice a peer that vanished."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 5), ("TCP_KEEPINTVL", 1), ("TCP_KEEPCNT", 20)):
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    if sys.platform == "linux":
        # No packet follows a token's frame to show that it was lost, so only the retransmission timer can, and its
        # usual minimum is 200 ms.
        with suppress(OSError):
            for microseconds in _TIMER_MICROSECONDS:
                sock.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MIN_US, microseconds)
                sock.setsockopt(socket.IPPROTO_TCP, _TCP_DELACK_MAX_US, microseconds)
