"""A model's answer, gathered or shown as it streams in."""

from dataclasses import dataclass

from shardwright.records import Json
from shardwright_cli.client.endpoint import ChatDelta
from shardwright_cli.render import terminal


@dataclass
class Answer:
    content: str = ""
    reasoning: str = ""
    finish_reason: str | None = None

    def hear(self, delta: ChatDelta) -> None:
        self.content += delta.content
        self.reasoning += delta.reasoning
        self.finish_reason = delta.finish_reason or self.finish_reason

    def end(self) -> None:
        """Called however the stream ended."""

    def to_json(self) -> Json:
        return {
            "content": self.content,
            "reasoning_content": self.reasoning or None,
            "finish_reason": self.finish_reason,
        }


class ShownAnswer(Answer):
    """Printed as it comes. Reasoning goes to standard error, so that a pipe gets the answer alone."""

    def __init__(self) -> None:
        super().__init__()
        self._notes, self._thinking = terminal.console(stderr=True), False

    def hear(self, delta: ChatDelta) -> None:
        if delta.reasoning:
            self._note(delta.reasoning if self._thinking else f"Thinking: {delta.reasoning.lstrip()}")
            self._thinking = True
        if delta.content:
            self._stop_thinking()
            print(terminal.plain(delta.content), end="", flush=True)
        super().hear(delta)

    def end(self) -> None:
        self._stop_thinking()
        if self.content and not self.content.endswith("\n"):
            print(flush=True)
        if self.finish_reason == "length":
            self._note("(cut off at the limit of tokens)\n")

    def _stop_thinking(self) -> None:
        if self._thinking:
            self._thinking = False
            self._note("\n" if self.reasoning.endswith("\n") else "\n\n")

    def _note(self, text: str) -> None:
        self._notes.print(text, style="dim italic", end="", soft_wrap=True)
