"""A tunnel to a pod's port through the API server, like that of `kubectl port-forward`.

The API server's proxy would be simpler, but it takes the Authorization header for itself, and not every control plane
can reach pods.
"""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from shardwright.errors import ShardwrightError
from shardwright_operator.kube.client.api import PODS, KubeApi

# Each message begins with its channel. The first on each channel holds only the port's number.
_PROTOCOL = "v4.channel.k8s.io"
_DATA, _ERRORS = b"\0", b"\1"
_CHUNK_BYTES = 1 << 15


@asynccontextmanager
async def forward(api: KubeApi, namespace: str, pod: str, port: int) -> AsyncIterator[aiohttp.BaseConnector]:
    """Yield a connector that is good for one connection. It uses a socket file, which other users cannot open."""
    connection: asyncio.Future[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = asyncio.Future()
    kubelet_error = bytearray()

    async def send(reader: asyncio.StreamReader) -> None:
        with suppress(ConnectionError):
            while data := await reader.read(_CHUNK_BYTES):
                await tunnel.send_bytes(_DATA + data)

    async def relay() -> None:
        reader, writer = await connection
        sending = asyncio.create_task(send(reader))
        opened_channels = set()
        try:
            async for message in tunnel:
                if message.type is not aiohttp.WSMsgType.BINARY:
                    break
                channel, data = message.data[:1], message.data[1:]
                if channel not in opened_channels:
                    opened_channels.add(channel)
                elif channel == _ERRORS:
                    kubelet_error.extend(data)
                elif channel == _DATA:
                    writer.write(data)
                    await writer.drain()
        except ConnectionError:
            pass  # the caller hung up
        finally:
            sending.cancel()
            writer.close()

    with tempfile.TemporaryDirectory(prefix="shardwright-") as folder:
        path = str(Path(folder, "pod"))
        async with (
            api.websocket(f"{PODS.path(namespace, pod)}/portforward?ports={port}", _PROTOCOL) as tunnel,
            await asyncio.start_unix_server(lambda *streams: connection.set_result(streams), path),
        ):
            relaying = asyncio.create_task(relay())
            try:
                yield aiohttp.UnixConnector(path)
            except ShardwrightError as error:
                if kubelet_error:
                    raise ShardwrightError(f"{error} ({kubelet_error.decode(errors='replace')})") from None
                raise
            finally:
                relaying.cancel()
                await asyncio.wait([relaying])
