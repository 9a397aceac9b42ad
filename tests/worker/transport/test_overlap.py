"""Large steps cross links while a worker computes."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from shardwright.api.spec import Precision
from shardwright.protocol import frames
from shardwright_worker.transport.link import Link
from shardwright_worker.transport.overlap import Overlap
from tests.support.engine import step_of

ROWS = np.ones((1024, 8192), np.float32)  # far more than sockets buffer


@pytest.fixture
def links():
    """The link from the worker before, the worker's own two, and that of the worker after."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = [
            Link(sock)
            for _ in range(2)
            for sock in (socket.create_connection(listener.getsockname()), listener.accept()[0])
        ]
    with closing(Overlap(ends[1], ends[2])) as own:
        yield ends[0], own, ends[3]
        for end in ends:
            end.close()


def test_the_next_step_arrives_whole_before_it_is_asked_for(links):
    before, own, _ = links
    with ThreadPoolExecutor(1) as pool:
        sent = [pool.submit(before.send, frame) for frame in (step_of(ROWS, 1), step_of(ROWS, 2), frames.Ping())]
        assert own.receive().entries[0].request == 1
        sent[1].result(60)
        assert own.receive().entries[0].request == 2
        assert own.receive() == frames.Ping()


def test_a_step_leaves_in_the_background_and_nothing_overtakes_it(links):
    _, own, after = links
    own.send(step_of(ROWS), Precision.FULL)  # which would wait for ever, since nobody reads yet
    with ThreadPoolExecutor(1) as pool:
        pool.submit(own.send, frames.Release(1), Precision.FULL)
        assert np.array_equal(after.receive().data, ROWS)
        assert after.receive() == frames.Release(1)
