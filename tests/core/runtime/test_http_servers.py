"""A member's servers, in the test's own process."""

import asyncio
import signal
import socket

from starlette.responses import PlainTextResponse

from shardwright.runtime.http_servers import health_server, start_server


def test_the_health_port_answers_one_request_and_servers_leave_signals_to_the_process():
    def handlers():
        return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    async def main():
        before = handlers()
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            servers = [health_server(PlainTextResponse("ok")) for _ in range(2)]
            tasks = list(map(start_server, servers, (first, second)))
            reader, writer = await asyncio.open_connection(*second.getsockname())
            writer.write(b"GET /health HTTP/1.1\r\n\r\n" * 100)
            received = await reader.read()
            writer.close()
            assert (received.count(b"HTTP/1.1 200"), b"connection: close" in received) == (1, True)
            assert handlers() == before
            for server in servers:
                server.should_exit = True
            await asyncio.gather(*tasks)
        assert handlers() == before

    asyncio.run(main())


def test_the_health_port_ignores_empty_lines_before_a_request():
    async def main():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            server = health_server(PlainTextResponse("ok"))
            serving = start_server(server, listener)
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(b"\r\n\r\n" + b"GET /health HTTP/1.1\r\n\r\n" * 2)
            received = await asyncio.wait_for(reader.read(), 30)
            writer.close()
            server.should_exit = True
            await serving
        assert received.count(b"HTTP/1.1 200") == 1

    asyncio.run(main())
