"""The translation of an output constraint into a grammar, in llguidance's dialect of Lark."""

import json
import re

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from shardwright.records import Json
from shardwright_gateway.chat.messages import Function
from shardwright_gateway.chat.tool_formats import ToolFormat
from shardwright_gateway.structured_output.constraint import OutputConstraint

# Given free white space, a model can write nothing else until its context is full.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": r",\x20?", "key_separator": r":\x20?"}
_COMBINING_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf"}
_MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
_TERMINALS = (
    "TEXT: /(?s:.*)/",
    r"SPACE: /[ \n]{1,2}/",
    r"PROSE: /([^{\[\s]|\[\s*[^{\s])(?s:.*)/",  # text that does not begin as a call or a list of calls does
)


class LarkWriter:
    """The writer of one grammar. Each private method returns an expression, and adds the rules that it refers to."""

    def __init__(self, tokenizer: Tokenizer, ll_tokenizer: LLTokenizer) -> None:
        self.json_expressions: list[str] = []  # the parts that can be costly to compile
        self._tokenizer = tokenizer
        self._ll_tokenizer = ll_tokenizer
        self._rules = list(_TERMINALS)

    def write(self, constraint: OutputConstraint) -> str:
        start = f"({' | '.join(self._answers(constraint))})"
        if reasoning_format := constraint.reasoning_format:
            separator = self._literal(reasoning_format.separator) or "SPACE?"
            reasoning = f"{self._text_until(reasoning_format.closing)} {separator}"
            if not constraint.starts_in_reasoning:
                reasoning = f"({self._literal(reasoning_format.opening)} {reasoning})?"
            start = f"{reasoning} {self._literal(reasoning_format.answer_prefix)} {start}"
        return "\n".join([f"start: {start}", *self._rules])

    def _answers(self, constraint: OutputConstraint) -> list[str]:
        """Returns the alternatives for what follows any reasoning."""
        answers = []
        if constraint.schema is not None and not constraint.must_call:
            answers.append(self._json(constraint.schema))
        tool_format = constraint.tool_format
        if not (tool_format and constraint.functions):
            return answers
        calls = self._calls(tool_format, constraint)
        trigger = self._literal(tool_format.trigger)
        if constraint.must_call:
            return [f"({trigger}) {calls}" if tool_format.needs_trigger else f"({trigger})? {calls}"]
        if constraint.schema is not None:  # beside a schema, only the trigger can tell a call from an answer
            return [*answers, f"({trigger}) {calls}"]
        if tool_format.needs_trigger:
            return ["TEXT", f"{self._text_until(tool_format.trigger)} {calls}"]
        return ["PROSE", f"({trigger})? {calls}"]

    def _calls(self, tool_format: ToolFormat, constraint: OutputConstraint) -> str:
        alternatives = []
        for function in constraint.functions:
            opening = self._literal(tool_format.before_name + function.name + tool_format.before_arguments)
            alternatives.append(f"{opening} {self._arguments(function)}")
        call = self._rule(f"({' | '.join(alternatives)}) {self._literal(tool_format.after_arguments)}")
        further_calls = ""
        if tool_format.separator and constraint.parallel_calls:
            further_calls = f"({self._literal(tool_format.separator)} {call})*"
        list_start = ""
        if tool_format.list_start:
            list_start = f'" "? {self._literal(tool_format.list_start)}'  # SentencePiece puts a space there
        return self._rule(f"{list_start} {call} {further_calls} {self._literal(tool_format.list_end)}")

    def _arguments(self, function: Function) -> str:
        keywords = function.parameters.keys()
        defaults: Json = {"type": "object"}
        # JSON Schema allows keys that it does not name, but a function would fail on them.
        names_every_key = not keywords or ("properties" in keywords and not keywords & _COMBINING_KEYWORDS)
        if names_every_key:
            defaults["additionalProperties"] = False
        return self._json(defaults | function.parameters, function.strict)

    def _json(self, schema: Json, is_strict: bool = True) -> str:
        options = _JSON_STYLE | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        expression = f"%json {json.dumps(schema | {'x-guidance': options})}"
        self.json_expressions.append(expression)
        return self._rule(expression)

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _text_until(self, marker: str) -> str:
        literal = self._literal(marker)
        if literal.startswith("<"):  # a special token, which TEXT cannot match
            return f"TEXT {literal}"
        return self._rule(f"TEXT {literal}", "[lazy]")

    def _literal(self, text: str) -> str:
        """Quotes a text. A special token in it is not the same as its characters, and has to be named by its id."""
        expressions = []
        plain = ""
        for part in _MARKER.split(text):
            token = self._tokenizer.token_to_id(part)
            if token is None or not self._ll_tokenizer.is_special_token(token):
                plain += part
                continue
            if plain:
                expressions.append(json.dumps(plain))
                plain = ""
            expressions.append(f"<[{token}]>")
        if plain:
            expressions.append(json.dumps(plain))
        return " ".join(expressions)
