"""A model's answer, collected or printed as it streams in."""

from dataclasses import dataclass

from shardwright.records import Json
from shardwright_cli.client.endpoint import ChatDelta
from shardwright_cli.render import terminal


@dataclass
class ChatAnswer:
    """A chat completion, collected from its stream."""

    content: str = ""
    reasoning: str = ""
    finish_reason: str | None = None

    def on_delta(self, delta: ChatDelta) -> None:
        self.content += delta.content
        self.reasoning += delta.reasoning
        self.finish_reason = delta.finish_reason or self.finish_reason

    def end(self) -> None:
        """Finish the answer. This is called however the stream ended."""

    def to_json(self) -> Json:
        return {
            "content": self.content,
            "reasoning_content": self.reasoning or None,
            "finish_reason": self.finish_reason,
        }


class PrintedAnswer(ChatAnswer):
    """An answer that is printed as it comes. Reasoning goes to standard error, so a pipe gets the answer alone."""

    def __init__(self) -> None:
        super().__init__()
        self._stderr = terminal.console(stderr=True)
        self._is_reasoning = False

    def on_delta(self, delta: ChatDelta) -> None:
        if delta.reasoning:
            self._note(delta.reasoning if self._is_reasoning else f"Thinking: {delta.reasoning.lstrip()}")
            self._is_reasoning = True
        if delta.content:
            self._end_reasoning()
            print(terminal.plain(delta.content), end="", flush=True)
        super().on_delta(delta)

    def end(self) -> None:
        self._end_reasoning()
        if self.content and not self.content.endswith("\n"):
            print(flush=True)
        if self.finish_reason == "length":
            self._note("(cut off at the limit of tokens)\n")

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            self._note("\n" if self.reasoning.endswith("\n") else "\n\n")

    def _note(self, text: str) -> None:
        terminal.print_text(self._stderr, text, style="dim italic", end="")
