"""Requests to a gateway."""

import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError
from yarl import URL

from shardwright.errors import ShardwrightError
from shardwright.records import Json

_SECONDS = 10  # to connect, and for what needs no model
_ERROR_BYTES = 1 << 16


@dataclass(frozen=True)
class ChatDelta:
    content: str
    reasoning: str
    finish_reason: str | None


def read_url(text: str) -> str:
    """A gateway's root, from its address with or without a scheme and /v1."""
    try:
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and not (url.user or url.password or url.query_string):
            return str(url.with_fragment(None)).rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise ShardwrightError("--url must be like http://127.0.0.1:8000, with no password or query")


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None = None
    title: str = ""  # for messages, if the URL would mean nothing to the user
    connector: aiohttp.BaseConnector | None = None

    async def get(self, path: str) -> Json:
        async with self._request("GET", path, None, aiohttp.ClientTimeout(_SECONDS)) as response:
            return {**await response.json(content_type=None)}

    async def chat(self, body: Json, hear: Callable[[ChatDelta], None]) -> None:
        limits, finished = aiohttp.ClientTimeout(sock_connect=_SECONDS), False
        async with self._request("POST", "/v1/chat/completions", body | {"stream": True}, limits) as response:
            async for text in response.content:
                if not text.startswith(b"data:") or (data := text[5:].strip()) == b"[DONE]":
                    continue
                event = json.loads(data)
                if event.get("error"):
                    raise ShardwrightError(_message(data))
                for choice in event.get("choices") or []:
                    delta, reason = choice.get("delta") or {}, choice.get("finish_reason")
                    hear(ChatDelta(str(delta.get("content") or ""), str(delta.get("reasoning_content") or ""), reason))
                    finished = finished or bool(reason)
        if not finished:
            raise ShardwrightError(f"{self.title or self.url} stopped before the end of its answer; ask again")

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Json | None, limits: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        title, answered = self.title or self.url, False
        if self.api_key and not self.api_key.isprintable():
            raise ShardwrightError("the API key has a line break or a control character; check --api-key")
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        wrong = f"{title} does not answer {path} as a gateway does"
        try:
            async with (
                aiohttp.ClientSession(connector=self.connector, timeout=limits, headers=headers) as http,
                http.request(method, self.url + path, json=body, allow_redirects=False) as response,
            ):
                if response.status != HTTPStatus.OK:
                    said = _message(await response.content.read(_ERROR_BYTES))
                    if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                        raise ShardwrightError(f"{title} wants a valid API key; pass --api-key or set OPENAI_API_KEY")
                    raise ShardwrightError(said or f"{wrong}, but with {response.status}; check --url")
                answered = True
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            if answered:
                raise ShardwrightError(f"{title} stopped before the end of its answer; ask again") from None
            cause = str(error) or "no answer"
            raise ShardwrightError(f"cannot reach {title}: {cause}; check that it is running") from None
        except (HttpProcessingError, ValueError, AttributeError, TypeError, RecursionError):
            raise ShardwrightError(f"{wrong}; check --url") from None


def _message(body: bytes) -> str:
    """That of an error in OpenAI's shape, if it is one."""
    try:
        error = json.loads(body)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError):
        return ""
