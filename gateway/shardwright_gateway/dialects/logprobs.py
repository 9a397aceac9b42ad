"""Scored tokens in OpenAI's two shapes."""

from typing import NamedTuple

from shardwright.protocol.frames import Score
from shardwright.records import Json
from shardwright_gateway.tokenizer.token_bytes import Spelling

_LEAST = -9999.0  # JSON has no infinity


class Scored(NamedTuple):
    token: int
    score: Score | None  # a prompt's first token has none
    offset: int  # in characters, from the start of the prompt


def for_chat(spelling: Spelling, tokens: list[Scored]) -> Json:
    def entry(token: int, logprob: float) -> Json:
        return {"token": spelling.name(token), "logprob": max(logprob, _LEAST), "bytes": list(spelling.bytes_of(token))}

    content = [
        entry(token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.alternatives]}
        for token, score, _ in tokens
        if score
    ]
    return {"content": content, "refusal": None}


def for_completion(spelling: Spelling, tokens: list[Scored]) -> Json:
    def likeliest(token: int, score: Score) -> dict[str, float]:
        found: dict[str, float] = {}
        for other, logprob in (*score.alternatives, (token, score.logprob)):
            found.setdefault(spelling.name(other), max(logprob, _LEAST))  # two tokens can look the same
        return found

    return {
        "tokens": [spelling.name(token) for token, _, _ in tokens],
        "token_logprobs": [max(score.logprob, _LEAST) if score else None for _, score, _ in tokens],
        "top_logprobs": [likeliest(token, score) if score else None for token, score, _ in tokens],
        "text_offset": [offset for _, _, offset in tokens],
    }
