"""One choice of an answer: from its tokens to reasoning, content, tool calls and scores."""

import codecs
from dataclasses import dataclass, field
from itertools import accumulate

from shardwright.records import Json
from shardwright_gateway.chat.reasoning_parser import ReasoningParser
from shardwright_gateway.chat.tool_parser import ToolParser
from shardwright_gateway.dialects.logprobs import ScoredToken
from shardwright_gateway.dialects.requests import ChatRequest, CompletionRequest
from shardwright_gateway.engine.scheduler import Sequence
from shardwright_gateway.processing.prompts import Prompt
from shardwright_gateway.structured_output.grammar import OutputConstraint
from shardwright_gateway.tokenizer.detokenizer import Detokenizer, StopFilter
from shardwright_gateway.tokenizer.token_bytes import TokenBytes


@dataclass
class ChoiceDelta:
    """What is new in a choice."""

    index: int
    content: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)
    scored: list[ScoredToken] = field(default_factory=list)
    finish_reason: str | None = None


class Choice:
    def __init__(
        self,
        index: int,
        spelling: TokenBytes,
        request: ChatRequest | CompletionRequest,
        prompt: Prompt,
        form: OutputConstraint,
        sequence: Sequence,
    ) -> None:
        self.index, self.prompt, self.sequence, self.tokens = index, prompt, sequence, 0
        self._spelling, self._form, self._is_chat = spelling, form, isinstance(request, ChatRequest)
        self._echoes = isinstance(request, CompletionRequest) and request.echo
        self._only_echoes = request.token_limit == 0
        self._guide = sequence.guide if request.alternatives is not None else None
        # A completion continues its prompt, so its first space counts; a chat's answer stands alone.
        decode = spelling.marked if form.thinking or form.functions else spelling.plain
        self._detokenizer = Detokenizer(decode, [] if self._is_chat else prompt.ids)
        self._reasoning = ReasoningParser(form.thinking, form.is_thinking) if form.thinking else None
        self._stops = StopFilter([] if form.must_call else request.stop)
        self._calls = None
        if form.calling and form.functions:
            # Under a grammar, JSON with no trigger is a call only where it was checked as one.
            is_bare = not form.is_enforced or (
                not form.calling.needs_trigger and (form.must_call or form.schema is None)
            )
            self._calls = ToolParser(form.calling, form.functions, is_bare)
        self._written = self._sent = 0  # characters into the stop filter, and out of it
        self._unsent: list[ScoredToken] = []  # they may be part of a stop string

    def take(self, token: int | None) -> ChoiceDelta:
        """None when there are no more. Nothing may follow a piece that has a finish reason."""
        piece = self._echo() if self._echoes and not self.tokens else ChoiceDelta(self.index)
        if self._only_echoes:
            piece.finish_reason = "length"
            return piece
        is_end = token in self.sequence.stop_ids
        if token is not None:
            self.tokens += 1
            if self._guide and not (is_end and self._is_chat):  # evaluations count on a score for the end too
                score = self._guide.scores[len(self.prompt.ids) - self._guide.first_scored + self.tokens - 1]
                self._unsent.append(ScoredToken(token, score, len(self.prompt.text) + self._written))
        is_last = token is None or is_end
        text = self._detokenizer.finish() if token is None or is_end else self._detokenizer.add(token)
        self._pass(piece, text, is_last)
        if is_last or self._stops.stopped:
            piece.finish_reason = "stop" if is_end or self._stops.stopped else "length"
            if self.sequence.guide:  # other choices may go on for long, and a grammar's states are large
                self.sequence.guide.matcher = None
            if self._calls:
                text, calls = self._calls.finish()
                piece.content, piece.calls = piece.content + text, calls[: None if self._form.many_calls else 1]
                piece.finish_reason = "tool_calls" if calls and piece.finish_reason == "stop" else piece.finish_reason
        return piece

    def _pass(self, piece: ChoiceDelta, text: str, is_last: bool) -> None:
        if self._reasoning:
            piece.reasoning, text = self._reasoning.add(text, is_last)
        self._written += len(text)
        text = self._stops.add(text) + (self._stops.finish() if is_last else "")
        self._sent += len(text)
        piece.content += self._calls.add(text) if self._calls else text
        if self._unsent:
            end = len(self.prompt.text) + self._sent
            sent = [each for each in self._unsent if each.offset < end or self._sent == self._written]
            piece.scored, self._unsent = piece.scored + sent, self._unsent[len(sent) :]

    def _echo(self) -> ChoiceDelta:
        piece = ChoiceDelta(self.index, self.prompt.text)
        if self._guide:
            decoder, ids = codecs.getincrementaldecoder("utf-8")("replace"), self.prompt.ids
            *starts, end = accumulate((len(decoder.decode(self._spelling.bytes_of(token))) for token in ids), initial=0)
            added = end - len(self.prompt.text)  # by the tokenizer, at the front
            scores = [None, *self._guide.scores]
            piece.scored = list(map(ScoredToken, ids, scores, [max(start - added, 0) for start in starts]))
        return piece
