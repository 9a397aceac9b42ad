"""`shardwright completion`, and the completions that a shell or kubectl is offered for a word."""

import io
import os
import shlex
from collections.abc import Callable
from contextlib import redirect_stdout

import typer
from typer.completion import get_completion_inspect_parameters, shell_complete

from shardwright.errors import ShardwrightError
from shardwright_cli.flags import Target

VARIABLE = "_SHARDWRIGHT_COMPLETE"  # set by the script, to ask for words
_TIMEOUT_SECONDS = 3
# These directives tell kubectl whether to offer file names too.
_FILES = ":0"
_NO_FILES = ":4"


def run_instruction(app: typer.Typer, instruction: str) -> int:
    """Print a shell's script for source_SHELL, or its completions for complete_SHELL."""
    # Typer's documented way, add_completion=True, would add two flags of its own and cannot serve kubectl.
    get_completion_inspect_parameters()  # which registers Typer's shells
    return shell_complete(typer.main.get_command(app), {}, "shardwright", VARIABLE, instruction)


def answer_kubectl(app: typer.Typer, words: list[str]) -> None:
    """Print completions for kubectl, which reads what fish does: a word, a tab and its meaning on each line."""
    *before, last = words or [""]
    incomplete = shlex.quote(last) if last else ""
    # Typer's script for fish sets these two.
    os.environ["_TYPER_COMPLETE_ARGS"] = f"{shlex.join(['shardwright', *before])} {incomplete}"
    os.environ["_TYPER_COMPLETE_FISH_ACTION"] = "get-args"
    with redirect_stdout(io.StringIO()) as offered:
        run_instruction(app, "complete_fish")
    lines = offered.getvalue().strip()
    print(f"{lines}\n{_NO_FILES}" if lines else _FILES)


def _completer(find: Callable[[Target], list[str]]) -> Callable[[typer.Context], list[str]]:
    """Make a Typer callback that calls `find` with the flags typed so far.

    An error would land in the middle of the user's line, so it offers nothing in place of one.
    """

    def offer(context: typer.Context) -> list[str]:
        def flag(name: str) -> str | None:
            return context.params.get(name) or context.find_root().params.get(name)

        target = Target(flag("namespace"), flag("context"), flag("kubeconfig"))
        try:
            return find(target)
        except (ShardwrightError, TimeoutError):
            return []

    return offer


def _names(target: Target, of_namespaces: bool) -> list[str]:
    import asyncio

    from shardwright_cli.client.cluster import open_cluster

    async def ask() -> list[str]:
        async with asyncio.timeout(_TIMEOUT_SECONDS), open_cluster(target) as cluster:
            models = await cluster.models(all_namespaces=of_namespaces)
        return sorted({model["metadata"]["namespace" if of_namespaces else "name"] for model in models})

    return asyncio.run(ask())


@_completer
def models(target: Target) -> list[str]:
    return _names(target, of_namespaces=False)


@_completer
def namespaces(target: Target) -> list[str]:
    """List the namespaces that have a model."""
    return _names(target, of_namespaces=True)


@_completer
def contexts(target: Target) -> list[str]:
    from shardwright_operator.kube.client.kubeconfig import read_kubeconfig

    return read_kubeconfig(target.kubeconfig).contexts
