"""The reasoning parser, which splits a model's reasoning from its answer, and each family's markers for it."""

from dataclasses import dataclass

from shardwright_gateway.tokenizer.stop_filter import StopFilter


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers that one family of models writes around its reasoning."""

    opening: str
    closing: str
    separator: str = ""  # between the reasoning and the answer
    answer_prefix: str = ""  # before the answer, with reasoning or without

    @property
    def markers(self) -> str:
        return self.opening + self.closing + self.separator + self.answer_prefix


# Each is keyed by a text that gives it away in a chat template. The first that is found counts.
_FORMATS = {
    "<|channel|>": ReasoningFormat(  # gpt-oss
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        separator="<|start|>assistant",
        answer_prefix="<|channel|>final<|message|>",
    ),
    "<channel|>": ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    "[THINK]": ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    "think>": ReasoningFormat("<think>", "</think>"),  # Qwen, DeepSeek
}


def detect_reasoning_format(template: str) -> ReasoningFormat | None:
    return next((reasoning_format for sign, reasoning_format in _FORMATS.items() if sign in template), None)


class ReasoningParser:
    """A streaming parser of one answer. Reasoning comes first or not at all, so a later marker is only text."""

    def __init__(self, reasoning_format: ReasoningFormat, starts_in_reasoning: bool) -> None:
        """`starts_in_reasoning` says that the prompt has already written the opening marker."""
        self._format = reasoning_format
        self._until_closing: StopFilter | None = None  # set while the text is reasoning
        self._optional_markers: list[str] = []  # those that may come next, in order
        self._held = ""  # it may be the start of a marker
        self._is_at_start = True  # of the reasoning or of the answer, where white space is dropped
        if starts_in_reasoning:
            self._until_closing = StopFilter([reasoning_format.closing])
        else:
            self._optional_markers = [reasoning_format.opening, reasoning_format.answer_prefix]

    def add(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """Returns what the text adds to the reasoning, and what it adds to the answer."""
        reasoning = ""
        while self._until_closing or self._optional_markers:
            if self._until_closing:
                reasoning += self._strip_at_start(self._until_closing.add(text))
                if not self._until_closing.stopped:
                    if is_last:
                        reasoning += self._until_closing.finish()
                    return reasoning, ""
                text = self._until_closing.after_stop
                self._until_closing = None
                self._is_at_start = True
                self._optional_markers = [self._format.separator, self._format.answer_prefix]
                continue
            text = (self._held + text).lstrip()
            self._held = ""
            marker = self._optional_markers[0]
            if text.startswith(marker):
                text = text.removeprefix(marker)
                if marker == self._format.opening:
                    self._until_closing = StopFilter([self._format.closing])
            elif marker.startswith(text) and not is_last:
                self._held = text
                return reasoning, ""
            del self._optional_markers[0]
        return reasoning, self._strip_at_start(text)

    def _strip_at_start(self, text: str) -> str:
        if self._is_at_start:
            text = text.lstrip()
            self._is_at_start = not text
        return text
