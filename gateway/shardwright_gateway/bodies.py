"""Reading a request's body, within its limit."""

from typing import TypeVar

from fastapi import Request

from shardwright.quantity import format_bytes
from shardwright_gateway.errors import ApiError
from shardwright_gateway.requests import MAX_BODY_BYTES, Body

B = TypeVar("B", bound=Body)


async def read_body(request: Request, kind: type[B]) -> B:
    too_large = ApiError(413, f"the request is larger than the limit of {format_bytes(MAX_BODY_BYTES)}")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return kind.parse(bytes(body))
