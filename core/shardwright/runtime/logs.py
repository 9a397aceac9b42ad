"""Logs of the operator, gateways and workers: text or JSON lines on standard error."""

import json
import logging
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime

from shardwright.errors import ShardwrightError

FORMAT_VARIABLE, LEVEL_VARIABLE = "SHARDWRIGHT_LOG_FORMAT", "SHARDWRIGHT_LOG_LEVEL"
QUOTE_ERROR = {"quote_error": True}  # as `extra`, where an error cannot have come from a request
_FORMATS, _LEVELS = ("text", "json"), ("debug", "info", "warning", "error")
_PACKAGES = ("shardwright", "shardwright_gateway", "shardwright_operator", "shardwright_worker")
_fields: ContextVar[Mapping[str, object] | None] = ContextVar("fields", default=None)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LogOptions:
    format: str = "text"
    level: str = "info"

    @classmethod
    def read(cls, environment: Mapping[str, str], level: str = "info") -> "LogOptions":
        def choose(variable: str, default: str, allowed: tuple[str, ...]) -> str:
            value = (environment.get(variable) or default).lower()
            if value not in allowed:
                raise ShardwrightError(f"{variable} is {value!r}; set it to one of {', '.join(allowed)}")
            return value

        return cls(choose(FORMAT_VARIABLE, cls.format, _FORMATS), choose(LEVEL_VARIABLE, level, _LEVELS))

    def variables(self) -> dict[str, str]:
        """Only what differs from the defaults."""
        pairs = {FORMAT_VARIABLE: (self.format, LogOptions.format), LEVEL_VARIABLE: (self.level, LogOptions.level)}
        return {name: value for name, (value, default) in pairs.items() if value != default}


@contextmanager
def fields(**values: object) -> Iterator[None]:
    """Put these on every line of this task, and of the tasks that it starts."""
    token = _fields.set({**(_fields.get() or {}), **values})
    try:
        yield
    finally:
        _fields.reset(token)


def configure(options: LogOptions, sees_prompts: bool) -> None:
    handler, level = logging.StreamHandler(), logging.getLevelNamesMapping()[options.level.upper()]
    handler.setFormatter(_Formatter(options.format == "json", sees_prompts))
    # Below warnings, libraries log signed URLs, headers and bodies.
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level)
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: log.critical("the process cannot go on", exc_info=error, extra=QUOTE_ERROR)
    threading.excepthook = lambda failure: log.error("a thread failed", exc_info=failure.exc_value)


def last_words(tail: str) -> str:
    """From the end of a log in either format, which may begin in the middle of a line."""
    line = tail.strip().rpartition("\n")[2]
    if line.endswith('"}'):
        return line[:-2].rpartition('": "')[2].rpartition("\\n")[2].replace('\\"', '"')
    return line


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool, sees_prompts: bool) -> None:
        super().__init__()
        self._as_json, self._sees_prompts = as_json, sees_prompts

    def format(self, record: logging.LogRecord) -> str:
        message, values, trace = record.getMessage(), _fields.get() or {}, ""
        quoting = not self._sees_prompts or hasattr(record, "quote_error")
        if record.name == "asyncio" and not quoting:  # the other lines show a task with its error or its result
            message = message.partition("\n")[0]
        if record.exc_info and (error := record.exc_info[1]):
            trace = "".join(traceback.format_exception(error) if quoting else _unquoted(error)).rstrip()
        if self._as_json:
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            line = {"time": time, "level": record.levelname.lower(), "logger": record.name, **values}
            return json.dumps(line | {"message": message} | ({"traceback": trace} if trace else {}), default=str)
        pairs = "".join(f" {key}={value}" for key, value in values.items())
        return f"{self.formatTime(record)} {record.levelname} {record.name}: {message}{pairs}\n{trace}".rstrip()


def _unquoted(error: BaseException, depth: int = 8) -> Iterator[str]:
    """A traceback without the errors' texts, which often repeat the input that caused them."""
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    for inner in [earlier, *(error.exceptions if isinstance(error, BaseExceptionGroup) else ())]:
        if inner and depth:
            yield from _unquoted(inner, depth - 1)
    yield "Traceback (most recent call last):\n"
    yield from traceback.format_tb(error.__traceback__)
    yield f"{type(error).__name__}\n"
