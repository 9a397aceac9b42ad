"""Running steps for gateways.

A session is one gateway's chain of links through the workers of one epoch. When any link of it closes, all do, and its
requests' KV cache is freed. Only named pages outlive it, from which the gateway restores what it can.
The links within a tensor-parallel group are shared: their end is that of every session, but they outlive any one.
"""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from shardwright.api.plan import Shard
from shardwright.api.spec import Precision
from shardwright.errors import ShardwrightError
from shardwright.protocol import frames, wire
from shardwright.protocol.control import identity
from shardwright.protocol.frames import (
    CacheNotice,
    Hello,
    LinkError,
    LinkRole,
    Ping,
    Release,
    Step,
    StepResult,
)
from shardwright.protocol.kv_pages import AskCopied, Copied, Locate, Restore, Seal
from shardwright.runtime.tls import Credentials
from shardwright_worker.drafting.draft_model import DraftModelSource
from shardwright_worker.drafting.drafter import Drafter
from shardwright_worker.kv_store.store import KvStore
from shardwright_worker.metrics import StepTimes
from shardwright_worker.runner.batch import BatchRunner
from shardwright_worker.runner.model_runner import ModelRunner
from shardwright_worker.runner.pages import PageKeeper
from shardwright_worker.sampling.draft_source import DraftSource
from shardwright_worker.serving.groups import Groups
from shardwright_worker.serving.shard_manager import ShardManager
from shardwright_worker.tensor_parallel.communicator import Communicator
from shardwright_worker.transport.link import Link
from shardwright_worker.transport.overlap import Overlap

log = logging.getLogger(__name__)
_HELLO_SECONDS = 30
_LOADING_SECONDS = 0.25


class Sessions:
    """The worker's listener for links, which serves each in a thread of its own."""

    def __init__(
        self,
        cluster_uid: str,
        manager: ShardManager,
        credentials: Credentials | None = None,
        times: StepTimes | None = None,
        kv_store: KvStore | None = None,
    ) -> None:
        self._uid = cluster_uid
        self._manager = manager
        self._credentials = credentials
        self._times = times or StepTimes()
        self._result_links: dict[tuple[str, int], Link] = {}  # to gateways, for sessions that have not arrived yet
        self._links: set[Link] = set()
        self._kv_store = kv_store or KvStore()
        self._groups = Groups(manager, self._dial, self._kv_store)
        self._is_ending = False
        manager.on_change = self._end_stale

    def run(self, listener: socket.socket) -> None:
        while True:
            with suppress(ConnectionError):
                threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()

    def end(self) -> None:
        """End all sessions and take no more. Other workers can still read the KV store."""
        self._is_ending = True
        for link in list(self._links):
            link.close()

    def _end_stale(self) -> None:
        for link in list(self._links):
            if self._manager.runner(link.epoch) is None:
                link.close()
        self._groups.end_stale()

    def _serve(self, sock: socket.socket) -> None:
        with suppress(OSError), sock:
            sock.settimeout(_HELLO_SECONDS)
            link = Link(sock, tls=self._credentials.context(server=True) if self._credentials else None, server=True)
            try:
                self._greet(link)
            except ShardwrightError as error:
                link.refuse(str(error))
            finally:
                self._links.discard(link)
                link.close()

    def _greet(self, link: Link) -> None:
        hello, link.epoch = link.receive_any()
        link.set_timeout(None)
        if not isinstance(hello, Hello) or hello.to != identity(self._uid, self._manager.name):
            raise LinkError("another worker has this address now")
        if hello.role is LinkRole.WEIGHTS:
            self._manager.store.peer_server.serve(link)
        if hello.role is LinkRole.LOADING:
            self._tell_of_loading(link)
        if hello.role is LinkRole.PAGES:
            self._kv_store.serve(link)
            return
        self._links.add(link)
        if self._is_ending:
            raise LinkError("it is stopping")
        runner = self._manager.runner(link.epoch)
        if runner is None:
            raise LinkError(f"epoch {link.epoch} is not loaded")
        if hello.role is LinkRole.PEER:
            self._groups.serve(link, hello, runner)
        elif hello.role is LinkRole.LOOKUPS:
            self._answer_lookups(link, PageKeeper(runner, self._kv_store))
        elif runner.slice and runner.slice.heads.start:
            raise LinkError("only rank 0 of a group takes sessions")
        elif hello.role is LinkRole.RESULTS:
            self._result_links[hello.session, link.epoch] = link
            try:
                link.send(frames.Welcome())
                link.wait_until_closed(link)
            finally:
                self._result_links.pop((hello.session, link.epoch), None)
        else:
            self._run_session(link, hello, runner)

    def _answer_lookups(self, link: Link, pages: PageKeeper) -> NoReturn:
        link.send(frames.Welcome())
        while True:
            match question := link.receive():
                case Locate():
                    link.send(pages.locate(question))
                case AskCopied():
                    link.send(Copied(tuple(map(pages.copied_tokens, question.names)), self._kv_store.is_moving))
                case _:
                    raise LinkError(f"a {type(question).__name__} frame has no place on this link")

    def _tell_of_loading(self, link: Link) -> NoReturn:
        """Tell a gateway how much there is still to load, again and again until it hangs up."""
        link.set_timeout(_HELLO_SECONDS)
        link.send(frames.Welcome())
        while True:
            link.send(self._loading())
            time.sleep(_LOADING_SECONDS)

    def _loading(self) -> frames.Loading:
        report = self._manager.report()
        assignment = self._manager.assignment
        orders = assignment.fetch.get(self._manager.name, []) if assignment else []
        is_awaited = any(not order.standby and order.range not in report.fetched for order in orders)
        fetch_bytes = report.fetch_total_bytes - report.fetch_bytes if is_awaited else 0
        return frames.Loading(max(report.total_bytes - report.loaded_bytes, 0), max(fetch_bytes, 0))

    def _onward(self, hello: Hello, epoch: int, version: int) -> tuple[Link, Precision]:
        chain = [group[0] for group in self._manager.plan(epoch).groups]
        index = [shard.worker for shard in chain].index(self._manager.name)
        if index + 1 == len(chain):
            if (hello.session, epoch) not in self._result_links:
                raise LinkError("the gateway's link for results has closed")
            return self._result_links[hello.session, epoch], Precision.FULL
        return self._dial(chain[index + 1], hello, epoch, version), chain[index].link

    def _dial(self, shard: Shard, hello: Hello, epoch: int, version: int = wire.PROTOCOL_VERSION) -> Link:
        assignment = self._manager.assignment
        if not assignment or shard.worker not in assignment.addresses:
            raise LinkError(f"{shard.worker} has no address yet")
        hello = hello.model_copy(update={"to": identity(self._uid, shard.worker)})
        address = assignment.addresses[shard.worker]
        seconds = assignment.timeouts.connect_seconds
        return Link.dial(address, hello, epoch, seconds, self._credentials, version)

    def _run_session(self, inward: Link, hello: Hello, runner: ModelRunner) -> None:
        communicator = self._groups.lead(inward.epoch, runner) if runner.slice else None
        onward, precision = self._onward(hello, inward.epoch, inward.version)
        requests = BatchRunner(runner, communicator)
        pages = PageKeeper(runner, self._kv_store, communicator)
        drafter = Drafter(self._draft_source_finder(inward.epoch, runner, requests), runner.model.vocab_size)
        links = Overlap(inward, onward, self._kv_store.sending_activations)
        try:
            inward.send(frames.Welcome())
            threading.Thread(target=_close_together, args=(onward, inward, communicator), daemon=True).start()
            while True:
                frame = links.receive()
                match frame:
                    case Step():
                        links.send(self._run_step(frame, requests, drafter), precision)
                        for draft in drafter.draft_ahead():
                            links.send(draft, precision)
                        continue
                    case Seal() | Restore():
                        table = requests.table(frame.request)
                        # It is passed on first, so that all shards copy at once. A refused request costs no copy.
                        if not (runner.is_last or table.fault):
                            links.send(frame, precision)
                        if isinstance(frame, Seal):
                            pages.seal(table, frame)
                        else:
                            pages.restore(table, frame)
                        continue
                    case _ if isinstance(frame, CacheNotice):
                        requests.apply(frame)
                        if isinstance(frame, Release):
                            drafter.release(frame.request)
                    case Ping():
                        runner.ping(communicator)
                    case _:
                        raise LinkError(f"a {type(frame).__name__} frame has no place on this link")
                if not (runner.is_last and isinstance(frame, CacheNotice)):
                    links.send(frame, precision)
        except ShardwrightError as error:
            log.warning("ending a session of epoch %d: %s", inward.epoch, error)
            onward.refuse(str(error))
        finally:
            requests.release_all()
            drafter.release_all()
            onward.close()
            links.close()

    def _run_step(self, step: Step, requests: BatchRunner, drafter: Drafter) -> Step | StepResult:
        began = time.monotonic()
        output = requests.run(step)
        self._times.observe(step, time.monotonic() - began)
        output = replace(output, busy_seconds=step.busy_seconds + time.monotonic() - began)
        return drafter.add_drafts(step, output) if isinstance(output, StepResult) else output

    def _draft_source_finder(
        self, epoch: int, runner: ModelRunner, requests: BatchRunner
    ) -> Callable[[], DraftSource | None]:
        """Return a function that gives a session's draft source whenever it has one that works."""
        config, loader = self._manager.draft_config(epoch), self._manager.drafts
        if config is None:
            return lambda: requests.draft_source
        source: DraftModelSource | None = None

        def find() -> DraftModelSource | None:
            nonlocal source
            draft_runner = loader.runner(config)
            if draft_runner and not source:
                source = DraftModelSource(draft_runner, runner.model.vocab_size, partial(loader.record_failure, config))
            return source if draft_runner else None

        return find


def _close_together(onward: Link, inward: Link, communicator: Communicator | None) -> None:
    """Close both links when any closes. The session's own thread may be stuck sending to a node that is gone."""
    onward.wait_until_closed(inward, *(communicator.links.values() if communicator else ()))
    inward.close()
    onward.close()
