"""The confined process that compiles and renders chat templates, in Jinja's sandbox."""

import functools
import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardwright_gateway.chat import sandbox

_ERROR_CHARACTERS = 1000


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only holds that text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(4)
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment.from_string(source, helpers)


def _work(job: list[Any]) -> dict[str, object]:
    """Without values, it says which variables the template uses."""
    source, values = job
    try:
        template = _compiled(source)
        if values is None:
            return {"variables": list({name.name for name in template.environment.parse(source).find_all(nodes.Name)})}
        return {"text": template.render(values)}
    except MemoryError:
        raise
    except Exception as error:  # a template can raise anything
        return {"error": str(error)[:_ERROR_CHARACTERS], "line": getattr(error, "lineno", None)}


if __name__ == "__main__":
    sandbox.serve(_work)
