"""The gateway's links to a pipeline: steps go to the first worker, and results come from the last."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from shardwright.api.plan import ReplicaPlan
from shardwright.protocol import frames, wire
from shardwright.protocol.control import Assignment, identity
from shardwright.protocol.frames import Frame, Hello, LinkError, LinkRole
from shardwright.runtime.tcp import tune
from shardwright.runtime.tls import Credentials


@dataclass(frozen=True)
class Caller:
    """The identity with which the gateway connects to workers."""

    cluster_uid: str
    credentials: Credentials | None


class _OlderWorkerError(LinkError):
    """A worker has answered in the previous version of the protocol, in which it can only refuse ours."""


@dataclass(frozen=True)
class WorkerLink:
    """A connection to one worker, which carries the frames of one epoch."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    epoch: int
    version: int

    async def receive(self) -> Frame:
        try:
            header = await self.reader.readexactly(wire.HEADER.size)
            kind, epoch, length = wire.decode_header(header)
            if wire.version_of(header) < self.version:
                raise _OlderWorkerError("it speaks an older protocol")
            frame = wire.decode_body(kind, await self.reader.readexactly(length), self.version)
            return wire.admit(frame, epoch, self.epoch)
        except (OSError, EOFError):
            raise LinkError("a link between the workers closed") from None

    def abort(self) -> None:
        self.writer.transport.abort()

    def send(self, *outgoing: Frame) -> None:
        if outgoing and not self.writer.is_closing():
            self.writer.write(b"".join([wire.encode(frame, self.epoch, version=self.version) for frame in outgoing]))


class LookupLinks:
    """Links to every worker of a plan, for questions that must not wait behind steps. Each carries one at a time."""

    def __init__(self, plan: ReplicaPlan, dial: Callable[[str], Awaitable[WorkerLink]], timeout: float) -> None:
        self._dial = dial
        self._timeout = timeout
        self._idle: dict[str, list[WorkerLink]] = {shard.worker: [] for shard in plan.shards}
        self._is_closed = False

    async def ask_all(self, question: Frame, seconds: float) -> list[Frame]:
        """Returns each worker's answer, which may take so many seconds beyond the usual timeout."""
        answers = []
        asking = (self._ask(worker, question, seconds + self._timeout) for worker in self._idle)
        for answer in await asyncio.gather(*asking, return_exceptions=True):
            if isinstance(answer, BaseException):
                raise answer
            answers.append(answer)
        return answers

    def close(self) -> None:
        self._is_closed = True
        for links in self._idle.values():
            while links:
                links.pop().abort()

    async def _ask(self, worker: str, question: Frame, seconds: float) -> Frame:
        idle = self._idle[worker]
        link = idle.pop() if idle else await self._dial(worker)
        try:
            link.send(question)
            async with asyncio.timeout(seconds):
                answer = await link.receive()
        except BaseException as error:
            link.abort()
            if isinstance(error, TimeoutError):
                raise LinkError(f"{worker} did not answer in {seconds:.0f} s") from None
            raise
        if self._is_closed:
            link.abort()
        else:
            idle.append(link)
        return answer


class Session:
    """The open links to the pipeline of one plan. The workers keep its block tables for as long as it lasts."""

    def __init__(self, plan: ReplicaPlan, steps: WorkerLink, results: WorkerLink, lookups: LookupLinks) -> None:
        self.plan = plan
        self.is_older = steps.version == wire.PREVIOUS_VERSION  # its workers are of the previous release
        if self.is_older:
            self.plan = plan.model_copy(update={"step_tokens": min(plan.step_tokens, wire.PREVIOUS_STEP_TOKENS)})
        self.last_heard = time.monotonic()
        self._steps = steps
        self._results = results
        self._lookups = lookups
        self.ask_all = lookups.ask_all

    @classmethod
    async def open(cls, caller: Caller, assignment: Assignment, plan: ReplicaPlan) -> "Session":
        """Connects, which succeeds only if every worker holds the epoch. This is the barrier between two plans."""
        try:
            return await cls._open(caller, assignment, plan, wire.PROTOCOL_VERSION)
        except _OlderWorkerError:
            return await cls._open(caller, assignment, plan, wire.PREVIOUS_VERSION)

    @classmethod
    async def _open(cls, caller: Caller, assignment: Assignment, plan: ReplicaPlan, version: int) -> "Session":
        name = uuid.uuid4().hex

        async def dial(role: LinkRole, worker: str) -> WorkerLink:
            hello = Hello(role=role, to=identity(caller.cluster_uid, worker), session=name)
            return await dial_worker(caller, assignment, worker, hello, plan, version)

        results = await dial(LinkRole.RESULTS, plan.groups[-1][0].worker)
        try:
            steps = await dial(LinkRole.STEPS, plan.shards[0].worker)
            lookups = LookupLinks(plan, partial(dial, LinkRole.LOOKUPS), assignment.timeouts.request_seconds)
            return cls(plan, steps, results, lookups)
        except BaseException:
            results.abort()
            raise

    def send(self, *outgoing: Frame) -> None:
        if self.is_older:  # such workers allocate pages step by step
            outgoing = tuple(frame for frame in outgoing if not isinstance(frame, frames.Reserve))
        self._steps.send(*outgoing)

    async def receive(self) -> Frame:
        frame = await self._results.receive()
        self.last_heard = time.monotonic()
        return frame

    async def wait_closed(self) -> None:
        """Raises LinkError once the first worker hangs up. That worker sends nothing else."""
        while True:
            await self._steps.receive()

    def close(self) -> None:
        self._steps.abort()
        self._results.abort()
        self._lookups.close()


async def dial_worker(
    caller: Caller,
    assignment: Assignment,
    worker: str,
    hello: Hello,
    plan: ReplicaPlan | None = None,
    version: int = wire.PROTOCOL_VERSION,
) -> WorkerLink:
    """Tries each of the worker's hosts, and returns the first link on which it is welcomed."""
    address = assignment.addresses.get(worker)
    failure = "it has no address yet"
    if address is None:
        raise LinkError(f"{worker}: {failure}")
    seconds = assignment.timeouts.connect_seconds
    # The first worker answers only when it has linked up with all the workers after it.
    welcome_seconds = seconds * len(plan.shards) if plan and hello.role is LinkRole.STEPS else seconds
    for host in address.hosts:
        link = None
        is_welcomed = False
        try:
            async with asyncio.timeout(seconds):
                tls = caller.credentials.context(server=False) if caller.credentials else None
                reader, writer = await asyncio.open_connection(host, address.port, ssl=tls)
                link = WorkerLink(reader, writer, plan.epoch if plan else 0, version)
            tune(writer.get_extra_info("socket"))
            link.send(hello)
            async with asyncio.timeout(welcome_seconds):
                await link.receive()
            is_welcomed = True
            return link
        except _OlderWorkerError:
            raise
        except (OSError, LinkError) as error:
            if link or host == address.host:  # that another of its hosts cannot be reached says little
                failure = str(error) or f"no answer in {seconds} s"
        finally:
            if link and not is_welcomed:
                link.abort()
    raise LinkError(f"{worker}: {failure}")
