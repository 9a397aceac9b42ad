"""Rendering a model's chat template. It is the model's code, not ours, so it runs in a sandbox."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardwright.errors import ModelError
from shardwright.records import Json
from shardwright_gateway.calling import calling_of
from shardwright_gateway.errors import ApiError
from shardwright_gateway.reasoning import thinking_of


class _Generation(Extension):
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


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source, helpers | special_tokens)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"the model's chat template has an error on line {error.lineno}: {error}") from None
        self.variables = {name.name for name in environment.parse(source).find_all(nodes.Name)}
        self.thinking, self.calling = thinking_of(source), calling_of(source, self.variables)
        self.markers = "".join(each.markers for each in (self.thinking, self.calling) if each)

    def render(self, messages: list[Json], tools: list[Json] | None = None, settings: Json | None = None) -> str:
        given = {"add_generation_prompt": True, "documents": None, **(settings or {})}
        try:
            return self._template.render(given | {"messages": messages, "tools": tools or None})
        except Exception as error:  # a template can raise anything
            raise ApiError(400, f"the model's chat template refuses these messages: {error}", "messages") from None
