"""Settings for a link's socket."""

import socket
import sys
from contextlib import suppress

_RTO_MIN_US, _DELACK_MAX_US = 45, 46  # Linux 6.15; Python has no names for them yet
_FLOORS = (20_000, 5_000)  # microseconds. The kernel refuses less than two of its ticks


def tune(sock: socket.socket) -> None:
    """Send at once, send again soon, and notice a peer that vanished."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("TCP_KEEPIDLE", 5), ("TCP_KEEPINTVL", 1), ("TCP_KEEPCNT", 20)):
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    # Nothing follows a token's frame to show that it was lost, so only the timer can, and its usual floor is 200 ms.
    with suppress(OSError):
        for floor in _FLOORS if sys.platform == "linux" else ():
            sock.setsockopt(socket.IPPROTO_TCP, _RTO_MIN_US, floor)
            sock.setsockopt(socket.IPPROTO_TCP, _DELACK_MAX_US, floor)
