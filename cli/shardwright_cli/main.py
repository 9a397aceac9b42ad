"""The command's verbs and flags. Each verb imports what it needs, so that help is quick."""

import json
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


@app.command()
def bench(
    url: Annotated[str, typer.Argument(help="Any OpenAI endpoint, up to /v1.")] = "http://127.0.0.1:8000/v1",
    concurrency: Annotated[int, typer.Option("--concurrency", "-c", min=1, max=1000, help="Clients at once.")] = 1,
    requests: Annotated[int | None, typer.Option(min=1, max=10**6, help="In all. Default: 4 for each client.")] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, max=10**6, help="Random words in each prompt.")] = 32,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Send this in place of random words.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The length of each answer.")] = 128,
    chat: Annotated[bool, typer.Option("--chat/--completions", help="Which route to use.")] = True,
    model: Annotated[str | None, typer.Option(help="Default: the first that the endpoint lists.")] = None,
    api_key: Annotated[str | None, typer.Option(help="Sent as a bearer token.", envvar="SHARDWRIGHT_API_KEY")] = None,
    temperature: Annotated[float, typer.Option(min=0, max=2)] = 0,
    timeout: Annotated[int, typer.Option(min=1, max=10**6, help="Seconds of silence that fail a request.")] = 300,
    extra: Annotated[str, typer.Option(metavar="JSON", help="More fields for each request; null drops one.")] = "{}",
    output: Annotated[Output, typer.Option("--output", "-o", help="How to print it.")] = Output.TABLE,
) -> None:
    """Put load on an endpoint, and report tokens a second, the time to the first token and the gaps between tokens."""
    import asyncio

    from shardwright_cli import tables
    from shardwright_cli.bench import Load, drive, summary

    try:
        fields = {**json.loads(extra)}
    except (ValueError, TypeError, RecursionError):
        raise ShardwrightError("""--extra must be a JSON object, such as '{"top_p": 0.9}'""") from None
    asked = prompt_tokens, max_tokens, prompt, chat, model, api_key, temperature, timeout
    found = summary(asyncio.run(drive(Load(url, concurrency, requests or 4 * concurrency, *asked, extra=fields))))
    if output is Output.JSON:
        print(json.dumps(found, indent=2))
    else:
        tables.print_load(tables.console(), found)
    if found["failed"]:
        raise ShardwrightError(f"{found['failed']} of {found['requests']} requests failed: {found['errors'][0]}")


def main() -> None:
    try:
        app()
    except ShardwrightError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
