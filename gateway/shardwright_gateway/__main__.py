"""A gateway's process."""

import asyncio
import os
import signal

import uvloop

from shardwright.protocol.control import API_KEYS_VARIABLE, API_PORT
from shardwright.runtime.member import Member
from shardwright_gateway.api.app import create_app
from shardwright_gateway.api.auth import KeyGuard
from shardwright_gateway.api.request_log import RequestLog
from shardwright_gateway.api.server import ApiServer
from shardwright_gateway.engine.session import Caller
from shardwright_gateway.gateway import Gateway


async def main() -> None:
    member = Member(API_PORT)
    gateway = Gateway(Caller(member.cluster_uid, member.credentials), member.prober.silence)
    registry = gateway.meter.registry
    app, keys = create_app(gateway), os.environ.get(API_KEYS_VARIABLE)
    server = ApiServer(RequestLog(app if keys is None else KeyGuard(app, keys), registry))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, server.drain)
    # The control routes stay up while answers end, since those may still need a new plan.
    parts = [server.serve(member.socket), member.serve(gateway.assign, gateway.report, registry), member.prober.run()]
    done, _ = await asyncio.wait(map(asyncio.create_task, parts), return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()
    os._exit(0)  # without waiting for a thread that is reading a model


if __name__ == "__main__":
    uvloop.run(main())
