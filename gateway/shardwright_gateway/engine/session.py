"""The gateway's two links to a pipeline: steps go to the first worker, and results come from the last."""

import asyncio
import time
import uuid
from dataclasses import dataclass

from shardwright.api.plan import ReplicaPlan
from shardwright.protocol import frames
from shardwright.protocol.control import Assignment, identity
from shardwright.protocol.frames import Frame, Hello, LinkError, LinkRole
from shardwright.runtime.tcp import tune
from shardwright.runtime.tls import Credentials


@dataclass(frozen=True)
class Caller:
    """The identity with which the gateway connects to workers."""

    cluster_uid: str
    credentials: Credentials | None


@dataclass(frozen=True)
class _WorkerLink:
    """A connection to one worker, which carries the frames of one epoch."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    epoch: int

    async def receive(self) -> Frame:
        try:
            kind, epoch, length = frames.decode_header(await self.reader.readexactly(frames.HEADER.size))
            frame = frames.decode_body(kind, await self.reader.readexactly(length))
            return frames.admit(frame, epoch, self.epoch)
        except (OSError, EOFError):
            raise LinkError("a link between the workers closed") from None

    def abort(self) -> None:
        self.writer.transport.abort()

    def send(self, *outgoing: Frame) -> None:
        if outgoing and not self.writer.is_closing():
            self.writer.write(b"".join([frames.encode(frame, self.epoch) for frame in outgoing]))


class Session:
    """The open links to the pipeline of one plan. The workers keep its KV cache for as long as it lasts."""

    def __init__(self, plan: ReplicaPlan, steps: _WorkerLink, results: _WorkerLink) -> None:
        self.plan = plan
        self.last_heard = time.monotonic()
        self._steps = steps
        self._results = results

    @classmethod
    async def open(cls, caller: Caller, assignment: Assignment, plan: ReplicaPlan) -> "Session":
        """Connects, which succeeds only if every worker holds the epoch. This is the barrier between two plans."""
        name = uuid.uuid4().hex

        async def dial(role: LinkRole, worker: str) -> _WorkerLink:
            hello = Hello(role=role, to=identity(caller.cluster_uid, worker), session=name)
            return await _dial(caller, assignment, worker, hello, plan)

        results = await dial(LinkRole.RESULTS, plan.groups[-1][0].worker)
        try:
            return cls(plan, await dial(LinkRole.STEPS, plan.shards[0].worker), results)
        except BaseException:
            results.abort()
            raise

    def send(self, *outgoing: Frame) -> None:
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


async def _dial(caller: Caller, assignment: Assignment, worker: str, hello: Hello, plan: ReplicaPlan) -> _WorkerLink:
    """Tries each of the worker's hosts, and returns the first link on which it is welcomed."""
    address = assignment.addresses.get(worker)
    failure = "it has no address yet"
    if address is None:
        raise LinkError(f"{worker}: {failure}")
    seconds = assignment.timeouts.connect_seconds
    # The first worker answers only when it has linked up with all the workers after it.
    welcome_seconds = seconds * len(plan.shards) if hello.role is LinkRole.STEPS else seconds
    for host in address.hosts:
        link = None
        is_welcomed = False
        try:
            async with asyncio.timeout(seconds):
                tls = caller.credentials.context(server=False) if caller.credentials else None
                reader, writer = await asyncio.open_connection(host, address.port, ssl=tls)
                link = _WorkerLink(reader, writer, plan.epoch)
            tune(writer.get_extra_info("socket"))
            link.send(hello)
            async with asyncio.timeout(welcome_seconds):
                await link.receive()
            is_welcomed = True
            return link
        except (OSError, LinkError) as error:
            if link or host == address.host:  # that another of its hosts cannot be reached says little
                failure = str(error) or f"no answer in {seconds} s"
        finally:
            if link and not is_welcomed:
                link.abort()
    raise LinkError(f"{worker}: {failure}")
