"""The routes that turn text into tokens and back, as vLLM has them."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from shardwright_gateway.api.admission import Ticket, unless_gone
from shardwright_gateway.dialects.requests import DetokenizeRequest, TokenizeRequest
from shardwright_gateway.errors import ApiError
from shardwright_gateway.gateway import Gateway
from shardwright_gateway.model import Model
from shardwright_gateway.processing.prompts import check_ids, encode, render

MAX_TOKENS = 2**17  # or twice the context: clients count tokens to find out that a text is too long


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    async def with_model(request: Request, work: Callable[[Model, int], Response]) -> Response:
        model, _, plan = await gateway.wait_for_model()
        return await Ticket.of(request).run(lambda: work(model, plan.max_seq_len))

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        asked = await Ticket.of(request).read(request, TokenizeRequest)
        return await unless_gone(request, with_model(request, partial(_tokenize, asked)))

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        asked = await Ticket.of(request).read(request, DetokenizeRequest)
        return await unless_gone(request, with_model(request, partial(_detokenize, asked.tokens)))

    return router


def _tokenize(asked: TokenizeRequest, model: Model, context: int) -> Response:
    text = render(model, asked) if asked.prompt is None else asked.prompt
    special_tokens = asked.add_special_tokens and asked.prompt is not None
    ids = _within_limit(encode(model, text, _most(context), special_tokens), context, "prompt")
    names = list(map(model.tokenizer.id_to_token, ids)) if asked.return_token_strs else None
    return JSONResponse({"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": names})


def _detokenize(ids: list[int], model: Model, context: int) -> Response:
    check_ids(model, _within_limit(ids, context, "tokens"), "tokens")
    return JSONResponse({"prompt": model.spelling.whole(ids)})


def _most(context: int) -> int:
    return max(MAX_TOKENS, 2 * context)


def _within_limit(ids: list[int] | None, context: int, param: str) -> list[int]:
    if ids is None or len(ids) > _most(context):
        raise ApiError(400, f"it is over the limit of {_most(context)} tokens; send it in parts", param)
    return ids
