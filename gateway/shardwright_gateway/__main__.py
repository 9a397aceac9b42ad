"""A gateway's process."""

import asyncio
import os
import signal

import uvloop

from shardwright.control import API_PORT, DRAIN_SECONDS
from shardwright.member import HttpServer, Member
from shardwright_gateway.api import create_app
from shardwright_gateway.gateway import Gateway
from shardwright_gateway.request_log import RequestLog
from shardwright_gateway.session import Caller

_ENDPOINT_LAG_SECONDS = 3  # a Service goes on sending connections to a pod for a moment after it is told to stop


async def main() -> None:
    member = Member(API_PORT)
    gateway = Gateway(Caller(member.cluster_uid, member.credentials), member.prober.silence)
    registry = gateway.meter.registry
    server = HttpServer(RequestLog(create_app(gateway), registry), DRAIN_SECONDS)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(
        signal.SIGTERM, loop.call_later, _ENDPOINT_LAG_SECONDS, setattr, server, "should_exit", True
    )
    # The control routes stay up while answers end, since those may still need a new plan.
    parts = [server.serve([member.socket]), member.serve(gateway.assign, gateway.report, registry), member.prober.run()]
    done, _ = await asyncio.wait(map(asyncio.create_task, parts), return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()
    os._exit(0)  # without waiting for a thread that is reading a model


if __name__ == "__main__":
    uvloop.run(main())
