"""A gateway's session with a worker of the previous protocol, played here from that release's recorded frames."""

import asyncio
from contextlib import closing, suppress

from shardwright.api.plan import ModelRef
from shardwright.protocol import frames, wire
from shardwright.protocol.control import Address, Assignment
from shardwright_gateway.engine.session import Caller, Session
from tests.core.protocol.test_versions import FRAMES, RECORDED
from tests.support.members import plan_of


def test_a_session_falls_back_to_the_previous_protocol_and_keeps_within_its_limits():
    links, received = [], []

    async def worker(reader, writer):
        async def read():
            header = await reader.readexactly(wire.HEADER.size)
            return header + await reader.readexactly(wire.decode_header(header)[2])

        with closing(writer), suppress(EOFError, ConnectionError):
            if wire.version_of((await read())[: wire.HEADER.size]) != 4:
                writer.write(bytes.fromhex(RECORDED["refusal"]))
                return
            links.append(writer)
            writer.write(bytes.fromhex(RECORDED["welcome"]))
            while True:
                received.append((await read()).hex())
                links[0].write(bytes.fromhex(RECORDED["result"]))

    async def scenario():
        plan = plan_of(ModelRef(source="hf://a/b"), 1, a=(0, 4)).model_copy(update={"step_tokens": 1024})
        async with await asyncio.start_server(worker, "127.0.0.1", 0) as server, asyncio.timeout(30):
            address = Address(host="127.0.0.1", port=server.sockets[0].getsockname()[1])
            assignment = Assignment(name="test", model=plan.model, addresses={"a": address})
            with closing(await Session.open(Caller("uid", None), assignment, plan)) as session:
                session.send(frames.Reserve(1, 0, 3, 0), FRAMES["step"])
                return session.plan.step_tokens, await session.receive()

    assert asyncio.run(scenario()) == (128, FRAMES["result"])
    assert received == [RECORDED["step"]]
