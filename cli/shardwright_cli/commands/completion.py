"""`shardwright completion`, and what a shell or kubectl is offered for a word."""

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
_SECONDS = 3
_FILES, _NO_FILES = ":0", ":4"  # what kubectl is to offer besides


def obey(app: typer.Typer, instruction: str) -> int:
    """Prints a shell's script for source_SHELL, and its words for complete_SHELL."""
    get_completion_inspect_parameters()  # which makes Typer's shells known
    return shell_complete(typer.main.get_command(app), {}, "shardwright", VARIABLE, instruction)


def answer_kubectl(app: typer.Typer, words: list[str]) -> None:
    """kubectl reads what fish does: a word, a tab and its meaning on each line."""
    *before, last = words or [""]
    os.environ["_TYPER_COMPLETE_ARGS"] = f"{shlex.join(['shardwright', *before])} {last and shlex.quote(last)}"
    os.environ["_TYPER_COMPLETE_FISH_ACTION"] = "get-args"
    with redirect_stdout(io.StringIO()) as offered:
        obey(app, "complete_fish")
    lines = offered.getvalue().strip()
    print(f"{lines}\n{_NO_FILES}" if lines else _FILES)


def _offering(find: Callable[[Target], list[str]]) -> Callable[[typer.Context], list[str]]:
    """With the flags typed so far. An error would land in the middle of the user's line, so it offers nothing."""

    def offer(context: typer.Context) -> list[str]:
        typed = [context.params, context.find_root().params]
        target = Target(*(typed[0].get(key) or typed[1].get(key) for key in ("namespace", "context", "kubeconfig")))
        try:
            return find(target)
        except (ShardwrightError, TimeoutError):
            return []

    return offer


def _names(target: Target, of_namespaces: bool) -> list[str]:
    import asyncio

    from shardwright_cli.client.cluster import open_cluster

    async def ask() -> list[str]:
        async with asyncio.timeout(_SECONDS), open_cluster(target) as cluster:
            models = await cluster.models(everywhere=of_namespaces)
        return sorted({model["metadata"]["namespace" if of_namespaces else "name"] for model in models})

    return asyncio.run(ask())


@_offering
def models(target: Target) -> list[str]:
    return _names(target, of_namespaces=False)


@_offering
def namespaces(target: Target) -> list[str]:
    """Those that have a model."""
    return _names(target, of_namespaces=True)


@_offering
def contexts(target: Target) -> list[str]:
    from shardwright_operator.kube.client.kubeconfig import read_kubeconfig

    return read_kubeconfig(target.kubeconfig).contexts
