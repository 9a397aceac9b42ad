"""An answer in OpenAI's shapes, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator

from shardwright.records import Json
from shardwright_gateway.dialects import logprobs
from shardwright_gateway.dialects.requests import ChatRequest, CompletionRequest
from shardwright_gateway.errors import ApiError
from shardwright_gateway.processing.generation import Generation
from shardwright_gateway.processing.output import ChoiceDelta
from shardwright_gateway.tokenizer.token_bytes import TokenBytes

_SILENT_TOKENS = 32  # while a long tool call is held, a comment now and then keeps proxies from hanging up


class Reply:
    def __init__(self, answer: Generation, request: ChatRequest | CompletionRequest, model: str, spelling: TokenBytes):
        self._answer, self._request, self._spelling = answer, request, spelling
        self._chat = isinstance(request, ChatRequest)
        prefix = "chatcmpl" if self._chat else "cmpl"
        self._common = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._begun: set[int] = set()

    def whole(self, pieces: list[ChoiceDelta]) -> bytes:
        apart: list[list[ChoiceDelta]] = [[] for _ in self._answer.choices]
        for piece in pieces:
            apart[piece.index].append(piece)
        choices = []
        for index, own in enumerate(apart):
            content, reasoning = "".join(p.content for p in own), "".join(p.reasoning for p in own).rstrip()
            piece = ChoiceDelta(index, content, reasoning, own[-1].calls, [each for p in own for each in p.scored])
            message = {"role": "assistant", "content": None if piece.calls else ""} | _fields(piece)
            choices.append(self._choice(piece, "message", message) | {"finish_reason": own[-1].finish_reason})
        return _text(self._object("chat.completion", choices) | {"usage": self._answer.usage()}).encode()

    async def events(self, first: ChoiceDelta, rest: AsyncIterator[ChoiceDelta]) -> AsyncIterator[str]:
        yield self._chunks(first)
        silent = 0
        try:
            async for piece in rest:
                chunks = self._chunks(piece)
                silent = 0 if chunks else silent + 1
                if not silent % _SILENT_TOKENS:
                    yield chunks or ":\n\n"
        except ApiError as error:
            yield _event(error.to_json())
        else:
            if self._request.stream_options.include_usage:
                yield _event(self._object("chat.completion.chunk", []) | {"usage": self._answer.usage()})
        yield "data: [DONE]\n\n"

    def _chunks(self, piece: ChoiceDelta) -> str:
        delta, choices = _fields(piece), []
        if piece.calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(piece.calls)]
        if piece.index not in self._begun:
            self._begun.add(piece.index)
            opening = {"role": "assistant", "content": ""}
            if self._chat and piece.scored:  # the openai package counts the logprobs of a first chunk twice
                choices.append(self._choice(ChoiceDelta(piece.index), "delta", opening))
            else:
                delta = opening | delta
        if delta or piece.scored:
            choices.append(self._choice(piece, "delta", delta))
        if piece.finish_reason:
            choices.append(self._choice(ChoiceDelta(piece.index), "delta", {}) | {"finish_reason": piece.finish_reason})
        return "".join([_event(self._object("chat.completion.chunk", [choice])) for choice in choices])

    def _choice(self, piece: ChoiceDelta, key: str, fields: Json) -> Json:
        shape = logprobs.for_chat if self._chat else logprobs.for_completion
        has_scores = piece.scored or (key == "message" and self._request.alternatives is not None)
        body = {key: fields} if self._chat else {"text": piece.content}
        scores = shape(self._spelling, piece.scored) if has_scores else None
        return {"index": piece.index, **body, "logprobs": scores, "finish_reason": None}

    def _object(self, chat_kind: str, choices: list[Json]) -> Json:
        return {**self._common, "object": chat_kind if self._chat else "text_completion", "choices": choices}


def _fields(piece: ChoiceDelta) -> Json:
    """Clients know reasoning by either name."""
    fields = {"content": piece.content, "reasoning": piece.reasoning, "reasoning_content": piece.reasoning}
    return {key: value for key, value in (*fields.items(), ("tool_calls", piece.calls)) if value}


def _text(data: Json) -> str:
    return json.dumps(data, separators=(",", ":"))


def _event(data: Json) -> str:
    return f"data: {_text(data)}\n\n"
