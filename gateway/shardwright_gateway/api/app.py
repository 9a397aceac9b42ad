"""The routes that clients use."""

import asyncio
import hashlib
import time
from contextlib import ExitStack
from functools import cache, partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from shardwright.api.plan import ReplicaPlan
from shardwright.api.spec import shown_source
from shardwright.records import Json
from shardwright_gateway.api import openapi, status, tokenize
from shardwright_gateway.api.admission import CLIENT_GONE, Admission, Ticket, unless_gone
from shardwright_gateway.api.auth import KEY_HEADERS
from shardwright_gateway.dialects.replies import Reply
from shardwright_gateway.dialects.requests import ChatRequest, CompletionRequest
from shardwright_gateway.errors import ApiError
from shardwright_gateway.gateway import Gateway
from shardwright_gateway.metrics import collector
from shardwright_gateway.processing.generation import Generation
from shardwright_gateway.processing.input import prepare


def create_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(title="Shardwright", openapi_url=None)
    app.add_middleware(Admission)
    document = cache(partial(openapi.document, app))
    app.include_router(status.routes(gateway))
    app.include_router(collector.routes(gateway))
    app.include_router(tokenize.routes(gateway))

    @app.exception_handler(ApiError)
    async def api_error(_: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def http_error(_: Request, error: HTTPException) -> Response:
        response = ApiError(error.status_code, f"{error.detail}; the API is under /v1").response()
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(ClientDisconnect)
    async def client_gone(*_: object) -> Response:
        return Response(status_code=CLIENT_GONE)

    @app.exception_handler(Exception)
    async def own_error(*_: object) -> Response:
        return ApiError(500, "the gateway failed on this request; its log has the cause").response()

    @app.get("/openapi.json", include_in_schema=False)
    async def described() -> Response:
        return JSONResponse(document())

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await _respond(gateway, request, await Ticket.of(request).read(request, ChatRequest))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await _respond(gateway, request, await Ticket.of(request).read(request, CompletionRequest))

    @app.get("/v1/models")
    async def models() -> Json:
        if gateway.assignment is None:
            return {"object": "list", "data": []}
        plan = gateway.plan()
        model = {
            "id": gateway.assignment.name,
            "object": "model",
            "created": int(gateway.started),
            "owned_by": "shardwright",
            "root": shown_source((plan or gateway.assignment).model.source),
            "max_model_len": plan.max_seq_len if plan else None,
        }
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if found := [model for model in (await models())["data"] if model["id"] == name]:
            return JSONResponse(found[0])
        raise ApiError(404, "no model has that name; /v1/models has the one that is served", "model", "model_not_found")

    return app


class _Stream(StreamingResponse):
    cleanup: ExitStack

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.cleanup:
            await super().__call__(scope, receive, send)


async def _respond(gateway: Gateway, request: Request, options: ChatRequest | CompletionRequest) -> Response:
    # How soon an answer starts shows what was asked before, so only those with the same key share prompts.
    keys = [options.cache_salt, *(request.headers.get(name) for name in KEY_HEADERS)]
    scope = hashlib.sha256(repr(keys).encode()).digest()
    return await unless_gone(request, _answer(gateway, Ticket.of(request), options, scope))


async def _answer(gateway: Gateway, ticket: Ticket, options: ChatRequest | CompletionRequest, scope: bytes) -> Response:
    asked = time.monotonic()
    while True:
        model, pipeline, plan = await gateway.wait_for_model()
        choices = await ticket.run(partial(prepare, model, options, plan.max_seq_len, scope), options.has_schema)
        if not pipeline.is_closed:  # or else the model was replaced meanwhile
            break
    with ExitStack() as cleanup:
        answer = Generation(pipeline, choices, options.n, gateway.meter, asked)
        cleanup.callback(answer.close)
        reply = Reply(answer, options, gateway.assignment.name if gateway.assignment else "", model.spelling)
        pieces = answer.pieces()
        if not options.stream:
            body = await asyncio.to_thread(reply.whole, [piece async for piece in pieces])
            return Response(body, headers=_headers(answer.plan or plan), media_type="application/json")
        # The headers wait for the first token, so that a request which never starts gets a proper status.
        events = reply.events(await anext(pieces), pieces)
        headers = _headers(answer.plan or plan) | {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        stream = _Stream(events, headers=headers, media_type="text/event-stream")
        stream.cleanup = cleanup.pop_all()
        return stream


def _headers(plan: ReplicaPlan) -> dict[str, str]:
    links = max((shard.link for shard in plan.shards), key=lambda precision: precision.rank)
    return {"X-Shardwright-Precision": plan.precision, "X-Shardwright-Link-Precision": links}
