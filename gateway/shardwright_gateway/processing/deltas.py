"""The one stream of deltas that every dialect translates into its own replies."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardwright.protocol.frames import TokenLogprobs
from shardwright_gateway.chat.tool_parser import ParsedToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


class TokenWithLogprobs(NamedTuple):
    """A token of a prompt or of an answer, with its logprob and the top logprobs at its position."""

    token: int
    logprobs: TokenLogprobs | None  # a prompt's first token has none
    offset: int  # in characters, from the start of the prompt


@dataclass
class ChoiceDelta:
    """What is new in one choice. Tool calls come whole, in the choice's last delta, which has the finish reason."""

    index: int
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ParsedToolCall] = field(default_factory=list)
    logprobs: list[TokenWithLogprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None


class TokenUsage(NamedTuple):
    """The token counts of a request. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # the prompt tokens that came from the prefix cache


def merge_deltas(deltas: list[ChoiceDelta]) -> list[ChoiceDelta]:
    """Joins a finished stream into one delta for each choice, in the order of their indexes."""
    by_choice: dict[int, list[ChoiceDelta]] = {}
    for delta in deltas:
        by_choice.setdefault(delta.index, []).append(delta)
    return [
        ChoiceDelta(
            index=index,
            content="".join(delta.content for delta in parts),
            reasoning="".join(delta.reasoning for delta in parts).rstrip(),
            tool_calls=parts[-1].tool_calls,
            logprobs=[token for delta in parts for token in delta.logprobs],
            finish_reason=parts[-1].finish_reason,
        )
        for index, parts in sorted(by_choice.items())
    ]
