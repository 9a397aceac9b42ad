"""Telling a model's reasoning from its answer."""

from dataclasses import dataclass

from shardwright_gateway.tokenizer.detokenizer import StopFilter


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers of one family of models."""

    opening: str
    closing: str
    turn: str = ""  # between the reasoning and the answer
    lead: str = ""  # before the answer, with reasoning or without

    @property
    def markers(self) -> str:
        return self.opening + self.closing + self.turn + self.lead


_BY_SIGN = {
    "<|channel|>": ReasoningFormat(  # gpt-oss
        "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"
    ),
    "<channel|>": ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    "[THINK]": ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    "think>": ReasoningFormat("<think>", "</think>"),  # Qwen, DeepSeek
}


def thinking_of(template: str) -> ReasoningFormat | None:
    return next((thinking for sign, thinking in _BY_SIGN.items() if sign in template), None)


class ReasoningParser:
    """Reasoning comes first or not at all, so a marker in the middle of an answer is only text."""

    def __init__(self, thinking: ReasoningFormat, is_open: bool) -> None:
        """`is_open` if the prompt has already begun the reasoning."""
        self._thinking = thinking
        self._end = StopFilter([thinking.closing]) if is_open else None
        self._expected = [] if is_open else [thinking.opening, thinking.lead]
        self._held, self._trims = "", True

    def add(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """What it adds to the reasoning, and to the answer."""
        reasoning = ""
        while self._end or self._expected:
            if self._end:
                reasoning += self._trimmed(self._end.add(text))
                if not self._end.stopped:
                    return reasoning + self._end.finish() * is_last, ""
                text, self._end, self._trims = self._end.rest, None, True
                self._expected = [self._thinking.turn, self._thinking.lead]
                continue
            text, self._held, marker = (self._held + text).lstrip(), "", self._expected[0]
            if text.startswith(marker):
                text = text[len(marker) :]
                if marker == self._thinking.opening:
                    self._end = StopFilter([self._thinking.closing])
            elif marker.startswith(text) and not is_last:
                self._held = text
                return reasoning, ""
            del self._expected[0]
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._trims:
            text = text.lstrip()
            self._trims = not text
        return text
