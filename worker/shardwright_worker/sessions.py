"""Running steps for gateways.

A session is one gateway's chain of links through the workers of one epoch. When any link of it closes, all do, and its
requests' cache is freed. So nothing outlives a fault, and the gateway starts again from its tokens.
"""

import logging
import socket
import threading
from collections import defaultdict
from contextlib import suppress

from shardwright import wire
from shardwright.control import identity
from shardwright.errors import ShardwrightError
from shardwright.spec import Precision
from shardwright.wire import Hello, LinkError, Ping, Release, Result, Role, Step
from shardwright_worker.cache import CacheFullError, Lease
from shardwright_worker.holding import Holder
from shardwright_worker.link import Link
from shardwright_worker.sampling import sample
from shardwright_worker.stage import Stage

log = logging.getLogger(__name__)
_HELLO_SECONDS = 30


class Sessions:
    def __init__(self, cluster_uid: str, holder: Holder) -> None:
        self._uid, self._holder = cluster_uid, holder
        self._returns: dict[tuple[str, int], Link] = {}  # to gateways, for sessions that have not arrived yet
        self._links: set[Link] = set()
        holder.on_change = self._end_stale

    def run(self, listener: socket.socket) -> None:
        while True:
            with suppress(ConnectionError):
                threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()

    def _end_stale(self) -> None:
        for link in list(self._links):
            if self._holder.stage(link.epoch) is None:
                link.close()

    def _serve(self, sock: socket.socket) -> None:
        with suppress(OSError):
            link = Link(sock)
            try:
                self._greet(link)
            except ShardwrightError as error:
                link.refuse(str(error))
            finally:
                self._links.discard(link)
                link.close()

    def _greet(self, link: Link) -> None:
        link.set_timeout(_HELLO_SECONDS)
        hello, link.epoch = link.receive_any()
        link.set_timeout(None)
        if not isinstance(hello, Hello) or hello.to != identity(self._uid, self._holder.name):
            raise LinkError("another worker has this address now")
        self._links.add(link)
        stage = self._holder.stage(link.epoch)
        if stage is None:
            raise LinkError(f"epoch {link.epoch} is not loaded")
        if hello.role is Role.RESULTS:
            self._returns[hello.session, link.epoch] = link
            try:
                link.send(wire.Welcome())
                link.receive()  # returns only when it closes
            finally:
                self._returns.pop((hello.session, link.epoch), None)
        else:
            self._run_session(link, hello, stage)

    def _onward(self, hello: Hello, epoch: int) -> tuple[Link, Precision]:
        assignment = self._holder.assignment
        plan = next((plan for plan in assignment.plans if plan.epoch == epoch), None) if assignment else None
        if not (assignment and plan):
            raise LinkError(f"epoch {epoch} has ended")
        index = [shard.worker for shard in plan.shards].index(self._holder.name)
        if index + 1 == len(plan.shards):
            if (hello.session, epoch) not in self._returns:
                raise LinkError("the gateway's link for results has closed")
            return self._returns[hello.session, epoch], Precision.FULL
        following = plan.shards[index + 1].worker
        if following not in assignment.addresses:
            raise LinkError(f"{following} has no address yet")
        hello = hello.model_copy(update={"to": identity(self._uid, following)})
        link = Link.dial(assignment.addresses[following], hello, epoch, assignment.timeouts.connect_seconds)
        return link, plan.shards[index].link

    def _run_session(self, inward: Link, hello: Hello, stage: Stage) -> None:
        onward, precision = self._onward(hello, inward.epoch)
        leases: dict[int, Lease] = defaultdict(Lease)
        refused: set[int] = set()
        try:
            inward.send(wire.Welcome())
            threading.Thread(target=_close_together, args=(onward, inward), daemon=True).start()
            while True:
                match frame := inward.receive():
                    case Step() if frame.request not in refused:
                        try:
                            onward.send(_step(stage, leases[frame.request], frame), precision)
                        except CacheFullError:
                            refused.add(frame.request)
                            onward.send(Result(frame.request, wire.NO_ROOM))
                    case Step():
                        pass
                    case Release():
                        refused.discard(frame.request)
                        stage.pages.release(leases.pop(frame.request, Lease()))
                        if not stage.is_last:
                            onward.send(frame)
                    case Ping() | Result():
                        onward.send(frame)
                    case _:
                        raise LinkError(f"a {type(frame).__name__} frame has no place on this link")
        except ShardwrightError as error:
            log.warning("ending a session of epoch %d: %s", inward.epoch, error)
            onward.refuse(str(error))
        finally:
            for lease in leases.values():
                stage.pages.release(lease)
            onward.close()


def _close_together(onward: Link, inward: Link) -> None:
    """In a thread of its own, because the session's may be stuck sending to a node that is gone."""
    onward.wait_until_closed(inward)
    inward.close()
    onward.close()


def _step(stage: Stage, lease: Lease, step: Step) -> Step | Result:
    if step.position != lease.length:
        raise LinkError(f"a step at position {step.position} does not follow the {lease.length} tokens cached")
    hidden = stage.forward(lease, step.data)
    if not stage.is_last:
        return Step(step.request, step.position, hidden, step.sampling)
    if step.sampling is None:
        return Result(step.request, wire.NO_TOKEN)
    return Result(step.request, sample(stage.logits(hidden[-1:])[0], step.sampling, lease.length))
