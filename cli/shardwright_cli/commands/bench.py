"""`shardwright bench`: a load generator for any OpenAI endpoint, which reports what its clients saw."""

import asyncio
import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from itertools import pairwise

import aiohttp
import numpy as np
from aiohttp.http import HttpProcessingError

from shardwright.errors import ShardwrightError
from shardwright.records import Json
from shardwright_cli.client.endpoint import event_data
from shardwright_cli.flags import Output
from shardwright_cli.render import tables, terminal

_MOST_RETRIES = 20
_LONGEST_WAIT = 120
# Each is one token in common vocabularies.
WORDS = """
time year people way day man thing woman life child world school state family student group country problem hand
part place case week company system program question work night point home water room mother area money story fact
month book eye job word business side kind head house service friend father power hour game line end city
"""


@dataclass(frozen=True)
class Load:
    """The load to put on an endpoint: how many requests, how many at once, and what each asks for."""

    url: str  # up to and including /v1
    concurrency: int = 1
    requests: int = 1
    prompt_tokens: int = 32
    max_tokens: int = 128
    prompt: str | None = None  # in place of random words
    chat: bool = True
    model: str | None = None
    api_key: str | None = None
    temperature: float = 0
    timeout: float = 300
    seed: int | None = None
    extra: Json = field(default_factory=dict)


@dataclass
class Exchange:
    """One request and its streamed response, as the client saw them."""

    began: float
    times: list[float] = field(default_factory=list)  # when each delta of text came
    text: str = ""
    usage: dict[str, int] = field(default_factory=dict)
    retries: int = 0
    error: str | None = None

    @property
    def tokens(self) -> int:
        return self.usage.get("completion_tokens") or len(self.times)


class _RequestFailedError(Exception):
    """The server refused a request, or did not finish its response."""


def _request_bodies(load: Load, model: str) -> Iterator[Json]:
    rng = random.Random(load.seed)  # every prompt differs, or the server's prefix cache would be measured
    options = {"model": model, "max_tokens": load.max_tokens, "temperature": load.temperature, "ignore_eos": True}
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    for _ in range(load.requests):
        text = load.prompt
        if text is None:
            text = " ".join(rng.choices(WORDS.split(), k=load.prompt_tokens))
        asked: Json = {"messages": [{"role": "user", "content": text}]} if load.chat else {"prompt": text}
        yield {key: value for key, value in (options | asked | load.extra).items() if value is not None}


def _seconds_to_wait(header: str) -> float:
    try:
        seconds = float(header) if header[:1].isdigit() else parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError:
        seconds = 1
    return min(max(seconds, 0), _LONGEST_WAIT)


async def _read_stream(response: aiohttp.ClientResponse, exchange: Exchange) -> None:
    finished = False
    async for line in response.content:
        data = event_data(line)
        if data is None:
            continue
        event = json.loads(data)
        if event.get("error"):
            raise _RequestFailedError(str(event["error"])[:300])
        if usage := event.get("usage"):
            exchange.usage = {key: int(usage.get(key) or 0) for key in ("prompt_tokens", "completion_tokens")}
        for choice in event.get("choices") or []:
            if choice.get("finish_reason"):
                finished = True
            delta = choice.get("delta") or {}
            if text := choice.get("text") or delta.get("content") or delta.get("reasoning_content"):
                exchange.times.append(time.monotonic())
                exchange.text += text
    if not finished:
        raise _RequestFailedError("the stream ended without a finish_reason")
    if not exchange.times:
        raise _RequestFailedError("the answer had no text to time")


async def _send(http: aiohttp.ClientSession, url: str, body: Json) -> Exchange:
    exchange = Exchange(time.monotonic())
    try:
        while True:
            async with http.post(url, json=body, allow_redirects=False) as response:
                if response.status == 200:
                    await _read_stream(response, exchange)
                    return exchange
                wait = response.headers.get("Retry-After", "1" if response.status == 429 else None)
                if wait is None or response.status not in (429, 503) or exchange.retries == _MOST_RETRIES:
                    text = (await response.content.read(300)).decode(errors="replace")
                    raise _RequestFailedError(f"{response.status}: {text}")
            exchange.retries += 1
            await asyncio.sleep(_seconds_to_wait(wait))
    except (_RequestFailedError, aiohttp.ClientError, TimeoutError) as error:
        exchange.error = str(error) or type(error).__name__
    except (HttpProcessingError, ValueError, AttributeError, TypeError, OverflowError, RecursionError) as error:
        exchange.error = f"the answer is not an OpenAI stream: {str(error)[:200]}"
    return exchange


async def _first_model(http: aiohttp.ClientSession, url: str) -> str:
    try:
        async with http.get(f"{url}/models", allow_redirects=False, raise_for_status=True) as response:
            return str((await response.json(content_type=None))["data"][0]["id"])
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        advice = "check that the URL is right and ends in /v1, or pass --api-key or --model"
        raise ShardwrightError(f"{url}/models names no model ({str(error) or 'no answer'}); {advice}") from None


async def run_load(load: Load) -> list[Exchange]:
    """Send the load. Each client sends its next request when its last has ended."""
    url = load.url.rstrip("/")
    async with aiohttp.ClientSession(
        # Some servers close a connection after a stream without saying so.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=load.timeout, sock_read=load.timeout),
        headers={"Authorization": f"Bearer {load.api_key}"} if load.api_key else {},
    ) as http:
        bodies = _request_bodies(load, load.model or await _first_model(http, url))
        route = f"{url}/chat/completions" if load.chat else f"{url}/completions"

        async def client() -> list[Exchange]:
            return [await _send(http, route, body) for body in bodies]

        by_client = await asyncio.gather(*(client() for _ in range(load.concurrency)))
        return [exchange for exchanges in by_client for exchange in exchanges]


def _percentiles_ms(seconds: list[float]) -> Json | None:
    if not seconds:
        return None
    figures = (round(float(value) * 1000, 2) for value in np.percentile(seconds, [50, 99, 100]))
    return dict(zip(("median", "p99", "max"), figures, strict=True))


def summarize(exchanges: list[Exchange]) -> Json:
    """Compute the throughput, the time to first token and the inter-token latency of the requests that succeeded."""
    succeeded = [exchange for exchange in exchanges if not exchange.error]
    began = min(exchange.began for exchange in exchanges)
    ended = max((exchange.times[-1] for exchange in succeeded), default=0)
    seconds = ended - began
    tokens = sum(exchange.tokens for exchange in succeeded)
    decode_speeds = []
    gaps = []
    for exchange in succeeded:
        decode_seconds = exchange.times[-1] - exchange.times[0]
        if decode_seconds:
            decode_speeds.append((exchange.tokens - 1) / decode_seconds)
        gaps += [later - earlier for earlier, later in pairwise(exchange.times)]
    return {
        "requests": len(exchanges),
        "failed": len(exchanges) - len(succeeded),
        "retries": sum(exchange.retries for exchange in exchanges),
        "seconds": round(max(seconds, 0), 3),
        "promptTokens": sum(exchange.usage.get("prompt_tokens") or 0 for exchange in succeeded),
        "completionTokens": tokens,
        "tokensPerSecond": round(tokens / seconds, 2) if succeeded else None,
        "streamTokensPerSecond": round(float(np.median(decode_speeds)), 2) if decode_speeds else None,
        "firstTokenMs": _percentiles_ms([exchange.times[0] - exchange.began for exchange in succeeded]),
        "gapMs": _percentiles_ms(gaps),
        "errors": sorted({exchange.error for exchange in exchanges if exchange.error})[:5],
    }


def read_extra(text: str) -> Json:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise ShardwrightError("""--extra must be a JSON object, such as '{"top_p": 0.9}'""") from None


def show_load(load: Load, output_format: Output) -> None:
    results = summarize(asyncio.run(run_load(load)))
    if output_format is Output.TABLE:
        tables.print_load(terminal.console(), results)
    else:
        terminal.print_document(results, output_format)
    if results["failed"]:
        raise ShardwrightError(f"{results['failed']} of {results['requests']} requests failed: {results['errors'][0]}")
