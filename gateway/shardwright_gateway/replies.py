"""An answer in OpenAI's shapes, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator

from shardwright.records import Json
from shardwright_gateway.answers import Answer
from shardwright_gateway.errors import ApiError


class Reply:
    def __init__(self, answer: Answer, model: str, chat: bool) -> None:
        self._answer, self._chat = answer, chat
        prefix = "chatcmpl" if chat else "cmpl"
        self._common = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def _object(self, chat_kind: str, choice: Json | None, finish_reason: str | None = None) -> Json:
        choices = [] if choice is None else [{"index": 0, **choice, "logprobs": None, "finish_reason": finish_reason}]
        return {**self._common, "object": chat_kind if self._chat else "text_completion", "choices": choices}

    def whole(self, text: str) -> Json:
        choice: Json = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        return self._object("chat.completion", choice, self._answer.finish_reason) | {"usage": self._answer.usage()}

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> str:
        choice = {"delta": delta} if self._chat else {"text": delta.get("content", "")}
        return _event(self._object("chat.completion.chunk", choice, finish_reason))

    async def events(self, first: str, rest: AsyncIterator[str], include_usage: bool) -> AsyncIterator[str]:
        yield self._chunk({"role": "assistant", "content": first})
        try:
            async for piece in rest:
                if piece:
                    yield self._chunk({"content": piece})
        except ApiError as error:
            yield _event(error.to_json())
        else:
            yield self._chunk({}, self._answer.finish_reason)
            if include_usage:
                yield _event(self._object("chat.completion.chunk", None) | {"usage": self._answer.usage()})
        yield "data: [DONE]\n\n"


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
