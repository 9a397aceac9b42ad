"""The command's verbs and flags. Each verb imports what it needs, so that help is quick."""

import sys
from enum import StrEnum
from importlib import metadata
from typing import Annotated

import typer

from shardwright.errors import ShardwrightError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
ManifestPath = Annotated[str, typer.Argument(metavar="MANIFEST", help="A file with one InferenceCluster, or -.")]


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"


def _show_version(asked: bool) -> None:
    if asked:
        print(f"shardwright {metadata.version('shardwright')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Serve one language model across mismatched machines."""


@app.command()
def run(
    manifest: ManifestPath,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Default 8000, or any free one with --prompt.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this, then exit.")] = None,
    nodes: Annotated[
        str | None, typer.Option(metavar="FILE", help="Act out these nodes (kubectl get nodes -o yaml).")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show the logs of workers and gateway.")] = False,
) -> None:
    """Serve a manifest on 127.0.0.1, with processes in place of pods."""
    from shardwright_cli.run import run_locally

    run_locally(manifest, port if port is not None else 8000 if prompt is None else 0, prompt, nodes, verbose)


@app.command()
def plan(
    manifest: ManifestPath,
    nodes: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="From kubectl get nodes -o yaml. Default: the current cluster."),
    ] = None,
    output: Annotated[Output, typer.Option("--output", "-o", help="How to print it.")] = Output.TABLE,
) -> None:
    """Say whether a model fits, and how, from its headers alone. Changes nothing."""
    from shardwright_cli.plan import show_plan

    show_plan(manifest, nodes, as_json=output is Output.JSON)


def main() -> None:
    try:
        app()
    except ShardwrightError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
