"""The gateway's side of steering a sequence. All of its state is here, so it outlives any worker."""

from dataclasses import dataclass, field, replace

from llguidance import LLMatcher

from shardwright.protocol.frames import TokenLogprobs
from shardwright.protocol.sampling_params import LogitsParams
from shardwright_gateway.errors import ApiError


@dataclass(eq=False)
class Guide:
    settings: LogitsParams
    first_scored: int  # the position of the first token that has a score
    matcher: LLMatcher | None = None  # shared by a request's choices until each has begun
    scores: list[TokenLogprobs] = field(default_factory=list)
    allowed: bytes = b""  # for the next token
    _has_begun: bool = False

    @property
    def unscored(self) -> int | None:
        """The first position of the prompt that still needs its score."""
        position = self.first_scored + len(self.scores)
        return position if position < self.settings.prompt else None

    def logits_params(self, start: int, tokens: list[int]) -> bytes:
        return replace(self.settings, start=start, tokens=tuple(tokens), allowed=self.allowed).pack()

    def note(self, position: int, score: TokenLogprobs) -> None:
        if position == self.first_scored + len(self.scores):  # or else a replay has brought it again
            self.scores.append(score)

    def accept(self, token: int) -> ApiError | None:
        if self.matcher:
            if not self._has_begun:
                self.matcher, self._has_begun = self.matcher.deep_copy(), True
            self.matcher.consume_token(token)
            self.allowed = self.matcher.compute_bitmask()
            if self.matcher.is_error():
                cause = self.matcher.get_error().partition("\n")[0][:200]
                return ApiError(400, f"the schema cannot be followed any further ({cause}); simplify it")
        return None
