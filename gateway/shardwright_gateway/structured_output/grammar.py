"""Grammars that hold an answer to a JSON schema or to a tool call, after any reasoning. llguidance runs them."""

import json
import re
import threading
from dataclasses import dataclass, field

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from shardwright.quantity import MIB, format_bytes
from shardwright.records import Json
from shardwright_gateway.chat.messages import Function
from shardwright_gateway.chat.reasoning_parser import ReasoningFormat
from shardwright_gateway.chat.sandbox import OverLimitError, Sandbox
from shardwright_gateway.chat.tool_formats import ToolFormat
from shardwright_gateway.errors import ApiError
from shardwright_gateway.structured_output.compile_check import LIMITS
from shardwright_gateway.structured_output.schema import reach

MAX_SCHEMA_BYTES = 256 * 1024
MAX_REACH = 1000  # llguidance recurses, and at twice this its stack overflows and ends the process
TRIAL_SECONDS, TRIAL_BYTES = 1, 128 * MIB
_trials = Sandbox("shardwright_gateway.structured_output.compile_check", TRIAL_BYTES, len("null"))
# Given free white space, a model can write nothing else until its context is full.
_STYLE = {"whitespace_flexible": False, "item_separator": r",\x20?", "key_separator": r":\x20?"}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")


@dataclass(frozen=True)
class OutputConstraint:
    """What an answer may be."""

    schema: Json | None = None
    thinking: ReasoningFormat | None = None
    is_thinking: bool = False  # the prompt has begun the reasoning
    calling: ToolFormat | None = None
    functions: list[Function] = field(default_factory=list)
    must_call: bool = False
    many_calls: bool = True

    @property
    def is_enforced(self) -> bool:
        return self.schema is not None or self.must_call or any(function.strict for function in self.functions)


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._stop_ids = tokenizer, vocab_size, stop_ids
        self._lock = threading.Lock()
        self._table: LLTokenizer | None = None

    def table(self) -> LLTokenizer:
        """Made when first needed, for it takes a second or two and about as much memory as the tokenizer."""
        with self._lock:
            if self._table is None:
                size = max(self._vocab_size, self._tokenizer.get_vocab_size())
                try:
                    self._table = LLTokenizer(self._tokenizer.to_str(), size, sorted(self._stop_ids) or None)
                except ValueError as error:
                    message = f"no schema can be enforced with this model's tokenizer ({error}); ask in the prompt"
                    raise ApiError(400, message, code="unsupported_parameter") from None
            return self._table

    def matcher(self, form: OutputConstraint) -> LLMatcher:
        param = "response_format" if form.schema is not None else "tools"
        schemas = [form.schema or {}, *(function.parameters for function in form.functions)]
        if len(json.dumps(schemas)) > MAX_SCHEMA_BYTES:
            raise ApiError(400, f"the schemas are larger than the limit of {format_bytes(MAX_SCHEMA_BYTES)}", param)
        if max(map(reach, schemas)) > MAX_REACH:
            message = f"the depths of a schema's references add up to over {MAX_REACH}; use fewer definitions"
            raise ApiError(400, message, param)
        grammar = (writer := _Writer(self._tokenizer, self.table())).write(form)
        try:
            _trials.run(f"start: {' | '.join(writer.schemas)}", TRIAL_SECONDS)
        except OverLimitError as over:
            message = f"the schema takes too much {over} to compile; use fewer properties, or simpler patterns"
            raise ApiError(400, message, param) from None
        matcher = LLMatcher(self.table(), grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():
            cause = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])[:300]
            raise ApiError(400, f"the schema cannot be enforced: {cause}; change or remove that part", param)
        return matcher


class _Writer:
    """Of llguidance's dialect of Lark."""

    def __init__(self, tokenizer: Tokenizer, table: LLTokenizer) -> None:
        self._tokenizer, self._table = tokenizer, table
        self.schemas: list[str] = []  # the parts that can be costly
        # Prose does not begin as a call or a list of calls does.
        self._rules = ["TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,2}/", r"PROSE: /([^{\[\s]|\[\s*[^{\s])(?s:.*)/"]

    def write(self, form: OutputConstraint) -> str:
        answers = [] if form.must_call or form.schema is None else [self._json(form.schema)]
        if calling := form.calling if form.functions else None:
            calls, trigger = self._calls(calling, form), self._literal(calling.trigger)
            if form.must_call or form.schema is not None:
                # Beside a schema, only the trigger can tell a call from an answer.
                answers.append(f"({trigger}){'' if calling.needs_trigger or answers else '?'} {calls}")
            elif calling.needs_trigger:
                answers += ["TEXT", f"{self._until(calling.trigger)} {calls}"]
            else:
                answers += ["PROSE", f"({trigger})? {calls}"]
        start = f"({' | '.join(answers)})"
        if thinking := form.thinking:
            rest = f"{self._until(thinking.closing)} {self._literal(thinking.turn) or 'SPACE?'}"
            thought = rest if form.is_thinking else f"({self._literal(thinking.opening)} {rest})?"
            start = f"{thought} {self._literal(thinking.lead)} {start}"
        return "\n".join([f"start: {start}", *self._rules])

    def _calls(self, c: ToolFormat, form: OutputConstraint) -> str:
        each = [f"{self._literal(c.before + f.name + c.between)} {self._arguments(f)}" for f in form.functions]
        call = self._rule(f"({' | '.join(each)}) {self._literal(c.after)}")
        more = f"({self._literal(c.separator)} {call})*" if c.separator and form.many_calls else ""
        head = f'" "? {self._literal(c.head)}' if c.head else ""  # SentencePiece puts a space there
        return self._rule(f"{head} {call} {more} {self._literal(c.tail)}")

    def _arguments(self, function: Function) -> str:
        """JSON Schema allows keys that it does not name, but a function would fail on them."""
        keys = function.parameters.keys()
        is_complete = not keys or ("properties" in keys and not keys & _COMBINING)
        usual: Json = {"type": "object", "additionalProperties": False} if is_complete else {"type": "object"}
        return self._json(usual | function.parameters, function.strict)

    def _json(self, schema: Json, is_strict: bool = True) -> str:
        options = _STYLE | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        self.schemas.append(f"%json {json.dumps(schema | {'x-guidance': options})}")
        return self._rule(self.schemas[-1])

    def _rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}{options}: {body}")
        return name

    def _until(self, marker: str) -> str:
        literal = self._literal(marker)
        return f"TEXT {literal}" if literal.startswith("<") else self._rule(f"TEXT {literal}", "[lazy]")

    def _literal(self, text: str) -> str:
        """A special token is not its spelling, and has to be named by its id."""
        parts, plain = list[str](), ""
        for piece in _MARKER.split(text):
            token = self._tokenizer.token_to_id(piece)
            if token is not None and self._table.is_special_token(token):
                parts, plain = [*parts, json.dumps(plain), f"<[{token}]>"], ""
            else:
                plain += piece
        return " ".join(part for part in [*parts, json.dumps(plain)] if part != '""')
