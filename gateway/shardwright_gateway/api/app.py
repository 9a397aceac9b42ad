"""The FastAPI application that clients use: its routes, and the responses to errors."""

from functools import cache, partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from shardwright.api.spec import shown_source
from shardwright.records import Json
from shardwright_gateway.api import metrics, openapi, status, tokenize
from shardwright_gateway.api.admission import CLIENT_GONE, Admission, AdmissionTicket
from shardwright_gateway.api.generate import generate
from shardwright_gateway.dialects.chat_completions import ChatReply, ChatRequest
from shardwright_gateway.dialects.completions import CompletionReply, CompletionRequest
from shardwright_gateway.errors import ApiError, internal_error
from shardwright_gateway.gateway import Gateway


def create_app(gateway: Gateway) -> FastAPI:
    # The names of the routes' functions are their operation ids in the OpenAPI document.
    app = FastAPI(title="Shardwright", openapi_url=None)
    app.add_middleware(Admission)
    _add_error_handlers(app)
    app.include_router(status.routes(gateway))
    app.include_router(metrics.routes(gateway))
    app.include_router(tokenize.routes(gateway))
    document = cache(partial(openapi.document, app))

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi_document() -> Response:
        return JSONResponse(document())

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await AdmissionTicket.of(request).read_body(request, ChatRequest)
        return await generate(gateway, request, body.to_generation_request(), partial(ChatReply, body))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = await AdmissionTicket.of(request).read_body(request, CompletionRequest)
        return await generate(gateway, request, body.to_generation_request(), partial(CompletionReply, body))

    @app.get("/v1/models")
    async def models() -> Json:
        model = _describe_model(gateway)
        return {"object": "list", "data": [model] if model else []}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        model = _describe_model(gateway)
        if model and model["id"] == name:
            return JSONResponse(model)
        raise ApiError(404, "no model has that name; /v1/models has the one that is served", "model", "model_not_found")

    return app


def _add_error_handlers(app: FastAPI) -> None:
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
    async def unexpected_error(*_: object) -> Response:
        return internal_error().response()


def _describe_model(gateway: Gateway) -> Json | None:
    if gateway.assignment is None:
        return None
    plan = gateway.plan()
    return {
        "id": gateway.assignment.name,
        "object": "model",
        "created": int(gateway.started),
        "owned_by": "shardwright",
        "root": shown_source((plan or gateway.assignment).model.source),
        "max_model_len": gateway.max_seq_len(),
    }
