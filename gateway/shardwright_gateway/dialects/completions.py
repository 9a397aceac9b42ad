"""OpenAI's Completions API, at /v1/completions."""

from shardwright.protocol.frames import TokenLogprobs
from shardwright.records import Json
from shardwright_gateway.dialects.openai_reply import MIN_LOGPROB, OpenAiReply
from shardwright_gateway.processing.deltas import ChoiceDelta, FinishReason, TokenWithLogprobs


class CompletionReply(OpenAiReply):
    """A text completion, or its stream of chunks, which have the same shape."""

    id_prefix = "cmpl"
    object_type = "text_completion"
    chunk_object_type = "text_completion"

    def _whole_choice(self, choice: ChoiceDelta) -> Json:
        logprobs = self._logprobs(choice.logprobs) if self._has_logprobs else None
        return _choice(choice.index, choice.content, logprobs, choice.finish_reason)

    def _streamed_choices(self, delta: ChoiceDelta, is_first: bool) -> list[Json]:
        choices = []
        if delta.logprobs:
            choices.append(_choice(delta.index, delta.content, self._logprobs(delta.logprobs)))
        elif delta.content or is_first:
            choices.append(_choice(delta.index, delta.content))
        if delta.finish_reason:
            choices.append(_choice(delta.index, "", finish_reason=delta.finish_reason))
        return choices

    def _logprobs(self, tokens: list[TokenWithLogprobs]) -> Json:
        return {
            "tokens": [self._token_bytes.text_of(token) for token, _, _ in tokens],
            "token_logprobs": [max(logprobs.logprob, MIN_LOGPROB) if logprobs else None for _, logprobs, _ in tokens],
            "top_logprobs": [
                self._top_logprobs(token, logprobs) if logprobs else None for token, logprobs, _ in tokens
            ],
            "text_offset": [offset for _, _, offset in tokens],
        }

    def _top_logprobs(self, token: int, logprobs: TokenLogprobs) -> dict[str, float]:
        """Returns the likeliest tokens and the sampled one. Of two that look the same, the likelier is kept."""
        by_text: dict[str, float] = {}
        for candidate, logprob in (*logprobs.top_logprobs, (token, logprobs.logprob)):
            by_text.setdefault(self._token_bytes.text_of(candidate), max(logprob, MIN_LOGPROB))
        return by_text


def _choice(index: int, text: str, logprobs: Json | None = None, finish_reason: FinishReason | None = None) -> Json:
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}
