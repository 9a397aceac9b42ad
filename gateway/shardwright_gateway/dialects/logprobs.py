"""Scored tokens in OpenAI's two shapes."""

from typing import NamedTuple

from shardwright.protocol.frames import TokenLogprobs
from shardwright.records import Json
from shardwright_gateway.tokenizer.token_bytes import TokenBytes

_LEAST = -9999.0  # JSON has no infinity


class ScoredToken(NamedTuple):
    token: int
    score: TokenLogprobs | None  # a prompt's first token has none
    offset: int  # in characters, from the start of the prompt


def for_chat(spelling: TokenBytes, tokens: list[ScoredToken]) -> Json:
    def entry(token: int, logprob: float) -> Json:
        return {"token": spelling.name(token), "logprob": max(logprob, _LEAST), "bytes": list(spelling.bytes_of(token))}

    content = [
        entry(token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.top_logprobs]}
        for token, score, _ in tokens
        if score
    ]
    return {"content": content, "refusal": None}


def for_completion(spelling: TokenBytes, tokens: list[ScoredToken]) -> Json:
    def likeliest(token: int, score: TokenLogprobs) -> dict[str, float]:
        found: dict[str, float] = {}
        for other, logprob in (*score.top_logprobs, (token, score.logprob)):
            found.setdefault(spelling.name(other), max(logprob, _LEAST))  # two tokens can look the same
        return found

    return {
        "tokens": [spelling.name(token) for token, _, _ in tokens],
        "token_logprobs": [max(score.logprob, _LEAST) if score else None for _, score, _ in tokens],
        "top_logprobs": [likeliest(token, score) if score else None for token, score, _ in tokens],
        "text_offset": [offset for _, _, offset in tokens],
    }
