"""The gateway's half of a sequence's logits processors. All of their state is here, so it outlives any worker."""

from dataclasses import dataclass, field, replace

from llguidance import LLMatcher

from shardwright.protocol.frames import TokenLogprobs
from shardwright.protocol.sampling_params import LogitsParams
from shardwright_gateway.errors import ApiError

_MAX_CAUSE_CHARACTERS = 200


class Lookahead:
    """A copy of a grammar's state, to try draft tokens on. One that exceeds its limits harms only the copy."""

    def __init__(self, matcher: LLMatcher, token_mask: bytes) -> None:
        self._matcher = matcher.deep_copy()
        self._token_mask = token_mask

    def count_allowed(self, tokens: list[int]) -> int:
        return self._matcher.validate_tokens(tokens)

    def masks(self, tokens: list[int], first: int = 0) -> list[bytes] | None:
        """Returns the mask after `first` of these tokens and that after each later one, unless the grammar fails.

        This uses the copy up.
        """
        masks = [] if first else [self._token_mask]
        for count, token in enumerate(tokens, start=1):
            self._matcher.consume_token(token)
            if count >= first:
                masks.append(self._matcher.compute_bitmask())
        return None if self._matcher.is_error() else masks


@dataclass(eq=False)
class Guide:
    """The state of a sequence that has penalties, a logit bias, logprobs or structured output."""

    params: LogitsParams
    first_logprob_position: int  # the position in the sequence that `scores` begins at
    matcher: LLMatcher | None = None  # shared by a request's choices until each has its first token
    token_mask: bytes = b""  # a bit for each token that the grammar allows next
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # the logprobs so far
    _owns_matcher: bool = False

    @property
    def next_prompt_logprob(self) -> int | None:
        """This is the first position of the prompt that still needs its logprob, if any does."""
        position = self.first_logprob_position + len(self.logprobs)
        return position if position < self.params.prompt else None

    def pack_logits_params(self, start: int, tokens: list[int], masks: list[bytes] | None = None) -> bytes:
        """Encodes what the last worker needs for a step. `tokens` are those from `start` on, which it lacks.

        A step with draft tokens has `masks`, one for each row.
        """
        allowed = b"".join(masks) if masks else self.token_mask
        return replace(self.params, start=start, tokens=tuple(tokens), allowed=allowed).pack()

    def look_ahead(self) -> Lookahead | None:
        return Lookahead(self.matcher, self.token_mask) if self.matcher else None

    def forced_tokens(self) -> list[int]:
        """Returns the tokens that the grammar leaves no choice about. Computing the mask has found them already."""
        return self.matcher.compute_ff_tokens() if self.matcher else []

    def record_logprobs(self, position: int, logprobs: TokenLogprobs) -> None:
        if position == self.first_logprob_position + len(self.logprobs):  # or else a replay has brought them again
            self.logprobs.append(logprobs)

    def logprobs_at(self, position: int) -> TokenLogprobs:
        return self.logprobs[position - self.first_logprob_position]

    def accept(self, *tokens: int) -> ApiError | None:
        """Advances the grammar by sampled tokens, and returns an error if it cannot go on."""
        if not self.matcher:
            return None
        if not self._owns_matcher:
            self.matcher = self.matcher.deep_copy()
            self._owns_matcher = True
        for token in tokens:
            self.matcher.consume_token(token)
        self.token_mask = self.matcher.compute_bitmask()
        if self.matcher.is_error():
            cause = self.matcher.get_error().partition("\n")[0][:_MAX_CAUSE_CHARACTERS]
            return ApiError(400, f"the schema cannot be followed any further ({cause}); simplify it")
        return None
