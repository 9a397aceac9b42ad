"""The gateway's two links to a pipeline: steps go to the first worker, and results come from the last."""

import asyncio
import time
import uuid
from dataclasses import dataclass

from shardwright.api.plan import ReplicaPlan
from shardwright.protocol import frames as wire
from shardwright.protocol.control import Assignment, identity
from shardwright.protocol.frames import Frame, Hello, LinkError, LinkRole
from shardwright.runtime.tcp import tune
from shardwright.runtime.tls import Credentials


@dataclass(frozen=True)
class Caller:
    """The gateway, as workers must know it."""

    cluster_uid: str
    credentials: Credentials | None


@dataclass(frozen=True)
class _Link:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    epoch: int

    async def receive(self) -> Frame:
        try:
            kind, epoch, length = wire.decode_header(await self.reader.readexactly(wire.HEADER.size))
            return wire.admit(wire.decode_body(kind, await self.reader.readexactly(length)), epoch, self.epoch)
        except (OSError, EOFError):
            raise LinkError("a link between the workers closed") from None

    def send(self, *frames: Frame) -> None:
        if frames and not self.writer.is_closing():
            self.writer.write(b"".join([wire.encode(frame, self.epoch) for frame in frames]))


class Session:
    def __init__(self, plan: ReplicaPlan, steps: _Link, results: _Link) -> None:
        self.plan = plan
        self.heard = time.monotonic()
        self._steps, self._results = steps, results

    @classmethod
    async def open(cls, caller: Caller, assignment: Assignment, plan: ReplicaPlan) -> "Session":
        """Succeeds only if every worker holds the epoch, which makes it the barrier between two plans."""
        name = uuid.uuid4().hex

        async def dial(role: LinkRole, worker: str) -> _Link:
            hello = Hello(role=role, to=identity(caller.cluster_uid, worker), session=name)
            return await _dial(caller, assignment, worker, hello, plan)

        results = await dial(LinkRole.RESULTS, plan.groups[-1][0].worker)
        try:
            return cls(plan, await dial(LinkRole.STEPS, plan.shards[0].worker), results)
        except BaseException:
            results.writer.transport.abort()
            raise

    def send(self, *frames: Frame) -> None:
        self._steps.send(*frames)

    async def receive(self) -> Frame:
        frame = await self._results.receive()
        self.heard = time.monotonic()
        return frame

    async def closed(self) -> None:
        """Raises LinkError once the first worker hangs up; it sends nothing else."""
        while True:
            await self._steps.receive()

    def close(self) -> None:
        self._steps.writer.transport.abort()
        self._results.writer.transport.abort()


async def _dial(caller: Caller, assignment: Assignment, worker: str, hello: Hello, plan: ReplicaPlan) -> _Link:
    address, seconds = assignment.addresses.get(worker), assignment.timeouts.connect_seconds
    failure = "it has no address yet"
    for host in address.hosts if address else []:
        assert address is not None
        link, welcomed = None, False
        try:
            async with asyncio.timeout(seconds):
                tls = caller.credentials.context(server=False) if caller.credentials else None
                link = _Link(*await asyncio.open_connection(host, address.port, ssl=tls), plan.epoch)
            tune(link.writer.get_extra_info("socket"))
            link.send(hello)
            async with asyncio.timeout(seconds * (len(plan.shards) if hello.role is LinkRole.STEPS else 1)):
                await link.receive()
            welcomed = True
            return link
        except (OSError, LinkError) as error:
            if link or host == address.host:
                failure = str(error) or f"no answer in {seconds} s"
        finally:
            if link and not welcomed:
                link.writer.transport.abort()
    raise LinkError(f"{worker}: {failure}")
