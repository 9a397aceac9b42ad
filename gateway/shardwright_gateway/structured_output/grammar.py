"""The compiler of grammars for structured output, with the limits on their cost. llguidance runs them."""

import json
import re
import threading

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from shardwright.quantity import KIB, MIB, format_bytes
from shardwright_gateway.chat.sandbox import OverLimitError, Sandbox
from shardwright_gateway.errors import ApiError
from shardwright_gateway.structured_output.compile_check import LIMITS
from shardwright_gateway.structured_output.constraint import OutputConstraint
from shardwright_gateway.structured_output.lark import LarkWriter
from shardwright_gateway.structured_output.schema import reference_depth

MAX_SCHEMA_BYTES = 256 * KIB
# of references: llguidance recurses, and at twice this depth its stack overflows and ends the process
MAX_REFERENCE_DEPTH = 1000
COMPILE_SECONDS = 1
COMPILE_BYTES = 128 * MIB
_MAX_CAUSE_CHARACTERS = 300
_ERROR_LOCATION = re.compile(r"^at \d+\(\d+\): ")  # in our grammar, which the client has never seen
_sandbox = Sandbox("shardwright_gateway.structured_output.compile_check", COMPILE_BYTES, len("null"))


class GrammarCompiler:
    """The maker of one model's matchers, each of which says what tokens a grammar allows next."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._stop_ids = stop_ids
        self._lock = threading.Lock()
        self._ll_tokenizer: LLTokenizer | None = None

    def ll_tokenizer(self) -> LLTokenizer:
        """Returns llguidance's copy of the tokenizer.

        It is made when first needed, for it takes a second or two and about as much memory as the original.
        """
        with self._lock:
            if self._ll_tokenizer is None:
                size = max(self._vocab_size, self._tokenizer.get_vocab_size())
                try:
                    self._ll_tokenizer = LLTokenizer(self._tokenizer.to_str(), size, sorted(self._stop_ids) or None)
                except ValueError as error:
                    message = f"no schema can be enforced with this model's tokenizer ({error}); ask in the prompt"
                    raise ApiError(400, message, code="unsupported_parameter") from None
            return self._ll_tokenizer

    def matcher(self, constraint: OutputConstraint) -> LLMatcher:
        """Compiles the constraint, or raises ApiError if it costs too much or cannot be enforced."""
        param = "response_format" if constraint.schema is not None else "tools"
        _check_size(constraint, param)
        writer = LarkWriter(self._tokenizer, self.ll_tokenizer())
        grammar = writer.write(constraint)
        _check_cost(writer.json_expressions, param)
        matcher = LLMatcher(self.ll_tokenizer(), grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():
            first_line = matcher.get_error().partition("\n")[0]
            cause = _ERROR_LOCATION.sub("", first_line)[:_MAX_CAUSE_CHARACTERS]
            raise ApiError(400, f"the schema cannot be enforced: {cause}; change or remove that part", param)
        return matcher


def _check_size(constraint: OutputConstraint, param: str) -> None:
    schemas = [constraint.schema or {}, *(function.parameters for function in constraint.functions)]
    if len(json.dumps(schemas)) > MAX_SCHEMA_BYTES:
        raise ApiError(400, f"the schemas are larger than the limit of {format_bytes(MAX_SCHEMA_BYTES)}", param)
    if max(map(reference_depth, schemas)) > MAX_REFERENCE_DEPTH:
        message = f"the depths of a schema's references add up to over {MAX_REFERENCE_DEPTH}; use fewer definitions"
        raise ApiError(400, message, param)


def _check_cost(json_expressions: list[str], param: str) -> None:
    """Compiles the schemas in a sandbox first, since a compilation in this process could not be stopped."""
    try:
        _sandbox.run(f"start: {' | '.join(json_expressions)}", COMPILE_SECONDS)
    except OverLimitError as limit:
        message = f"the schema takes too much {limit} to compile; use fewer properties, or simpler patterns"
        raise ApiError(400, message, param) from None
