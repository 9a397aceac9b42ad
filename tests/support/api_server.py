"""A stand-in for an API server with a gateway behind it, for the command's tests. It answers from what it is given."""

import asyncio
import json
import threading

from aiohttp import web

CLUSTERS = "/apis/shardwright.dev/v1alpha1"


class ApiServer:
    """An API server and a gateway on one loopback port. A test sets its attributes to say what it answers."""

    def __init__(self):
        self.models, self.events, self.pods, self.nodes = [], [], [], []
        self.has_crd = True
        self.refusals = {}  # a status, by the last word of a path
        self.stream = []  # the events of each answer
        self.asked = []  # the headers and body of each question

    def __enter__(self):
        app = web.Application(middlewares=[self._refuse])
        app.add_routes(
            [
                web.get(f"{CLUSTERS}/inferenceclusters", self._models),
                web.get(CLUSTERS + "/namespaces/{namespace}/inferenceclusters", self._models),
                web.get(CLUSTERS + "/namespaces/{namespace}/inferenceclusters/{name}", self._models),
                web.get("/api/v1/{kind}", self._others),
                web.get("/api/v1/namespaces/{namespace}/{kind}", self._others),
                web.get("/api/v1/namespaces/{namespace}/pods/{name}/portforward", self._forward),
                web.get("/v1/models", self._served),
                web.post("/v1/chat/completions", self._chat),
            ]
        )
        self._loop = asyncio.new_event_loop()
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0).start())
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def say(self, *deltas, finish="stop"):
        self.stream = [{"choices": [{"delta": delta}]} for delta in deltas]
        if finish:
            self.stream.append({"choices": [{"delta": {}, "finish_reason": finish}]})

    @web.middleware
    async def _refuse(self, request, handler):
        word = request.path.rpartition("/")[2]
        if status := self.refusals.get(word):
            return web.json_response({"kind": "Status", "message": f"{word} is forbidden"}, status=status)
        return await handler(request)

    async def _models(self, request):
        if not self.has_crd:
            return web.Response(status=404, text="404 page not found")
        found = [model for model in self.models if request.match_info.items() <= model["metadata"].items()]
        if "name" not in request.match_info:
            return web.json_response({"metadata": {}, "items": found})
        return web.json_response(found[0] if found else {"message": "not found"}, status=200 if found else 404)

    async def _others(self, request):
        return web.json_response({"metadata": {}, "items": getattr(self, request.match_info["kind"])})

    async def _served(self, _):
        return web.json_response({"data": []})

    async def _chat(self, request):
        self.asked.append((request.headers, await request.json()))
        lines = (f"data: {json.dumps(event)}\n\n" for event in self.stream)
        return web.Response(text="".join(lines), content_type="text/event-stream")

    async def _forward(self, request):
        """Forward the port to this same server, framed as a kubelet does it."""
        tunnel = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await tunnel.prepare(request)
        for channel in (b"\0", b"\1"):
            await tunnel.send_bytes(channel + int(request.query["ports"]).to_bytes(2, "little"))
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)

        async def answer():
            while data := await reader.read(50):
                await tunnel.send_bytes(b"\0" + data)

        answering = asyncio.create_task(answer())
        async for message in tunnel:
            writer.write(message.data[1:])
        answering.cancel()
        writer.close()
        return tunnel
