"""Output for a person or a pipe.

What comes from a cluster or a model may hold control characters, which a terminal would obey. So it is printed only
through `plain`, `line` or `print_text`, which escape them.
"""

import json
import re

import yaml
from rich.console import Console
from rich.text import Text

from shardwright.records import Json
from shardwright_cli.flags import Output

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: str) -> str:
    """Escape the control characters, so that a terminal obeys none."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


def line(*parts: str | tuple[str, str]) -> Text:
    """Join texts, each with or without a style, and escape their control characters."""
    return Text.assemble(*(plain(part) if isinstance(part, str) else (plain(part[0]), part[1]) for part in parts))


def print_text(output: Console, text: str, style: str | None = None, end: str = "\n") -> None:
    """Print text with its control characters escaped. It is not wrapped, so that a command in it can be copied."""
    output.print(plain(text), style=style, end=end, soft_wrap=True)


def console(stderr: bool = False) -> Console:
    """Make a console that reads nothing as markup, and does not wrap for a pipe."""
    output = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not output.is_terminal:
        output.width = 200
    return output


def bar(output: Console, share: float, width: int, style: str = "cyan") -> Text:
    full, empty = "#." if output.options.ascii_only else "█░"
    least = 1 if share > 0 else 0  # so that a little does not look like nothing
    filled = min(max(round(width * share), least), width)
    return line((full * filled, style), (empty * (width - filled), "dim"))


def print_document(document: Json, output_format: Output) -> None:
    text = json.dumps(document, indent=2) if output_format is Output.JSON else yaml.safe_dump(document, sort_keys=False)
    print(text.rstrip("\n"), flush=True)
