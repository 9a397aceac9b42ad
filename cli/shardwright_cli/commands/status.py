"""`shardwright status`: a model's state or a list of models, once or kept up to date."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from datetime import UTC, datetime

from rich.console import Console, Group, RenderableType
from rich.live import Live

from shardwright.errors import ShardwrightError
from shardwright_cli.client.endpoint import Endpoint, read_url
from shardwright_cli.client.view import ModelView
from shardwright_cli.flags import PROGRAM, Output, Target
from shardwright_cli.render import terminal
from shardwright_cli.render.picture import draw_list, draw_model

_POLL_SECONDS = 1
_SEPARATORS = {Output.TABLE: "\n", Output.YAML: "---\n", Output.JSON: ""}


@dataclass(frozen=True)
class StatusQuery:
    """Which models to show, and where to ask for them."""

    name: str | None
    target: Target
    all_namespaces: bool
    url: str | None
    api_key: str | None


@dataclass(frozen=True)
class StatusResult:
    """What one poll found."""

    views: list[ModelView]
    namespace: str | None = None  # where they were looked for
    error: str | None = None  # why they may be out of date


def show_status(query: StatusQuery, watch: bool, output_format: Output) -> None:
    given = [choice for choice in (query.name, query.all_namespaces, query.url) if choice]
    if len(given) > 1:
        raise ShardwrightError("give only one of NAME, --all-namespaces and --url")
    asyncio.run(_show(query, watch, output_format))


async def _show(query: StatusQuery, watch: bool, output_format: Output) -> None:
    console = terminal.console()
    async with aclosing(_poll(query)) as results:
        result = await anext(results)
        if watch and output_format is Output.TABLE and console.is_terminal and not console.is_dumb_terminal:
            with Live(_draw(console, query, result), console=console, auto_refresh=False) as live:
                async for result in results:
                    live.update(_draw(console, query, result), refresh=True)
        _print(console, query, result, output_format)
        while watch:
            before = result
            result = await anext(results)
            if result.error and result.error != before.error:
                terminal.print_text(terminal.console(stderr=True), f"error: {result.error}")
            elif not result.error and result != before:
                print(_SEPARATORS[output_format], end="")
                _print(console, query, result, output_format)


async def _poll(query: StatusQuery) -> AsyncGenerator[StatusResult]:
    """Poll for ever. Only the first poll may fail: a watch outlasts a server that is away, and a token that expires."""
    poll_source = _poll_gateway if query.url else _poll_cluster
    result = None
    while True:
        try:
            async with aclosing(poll_source(query)) as results:
                async for result in results:
                    yield result
                    await asyncio.sleep(_POLL_SECONDS)
        except ShardwrightError as error:
            if result is None:
                raise
            yield StatusResult(result.views, result.namespace, str(error))
            await asyncio.sleep(_POLL_SECONDS)


async def _poll_gateway(query: StatusQuery) -> AsyncGenerator[StatusResult]:
    endpoint = Endpoint(read_url(query.url or ""), query.api_key)
    while True:
        yield StatusResult([ModelView.from_gateway(await endpoint.get("/status"), endpoint.url)])


async def _poll_cluster(query: StatusQuery) -> AsyncGenerator[StatusResult]:
    from shardwright_cli.client.cluster import open_cluster  # slow to import, and --url does without it

    async with open_cluster(query.target) as cluster:
        namespace = None if query.all_namespaces else cluster.namespace
        while True:
            models = [await cluster.model(query.name)] if query.name else await cluster.models(query.all_namespaces)
            events = await cluster.events(models[0]) if len(models) == 1 and not query.all_namespaces else None
            yield StatusResult([ModelView.from_cluster(model, events) for model in models], namespace)


def _draw(console: Console, query: StatusQuery, result: StatusResult) -> RenderableType:
    drawn: RenderableType
    if not result.views:
        flags = query.target.in_namespace(None).flags()
        elsewhere = f"Namespace {result.namespace} has no model; {PROGRAM} status -A{flags} looks in all namespaces."
        drawn = terminal.line(elsewhere if result.namespace else "There is no model; apply an InferenceCluster.")
    elif len(result.views) == 1 and not query.all_namespaces:
        drawn = draw_model(console, result.views[0], query.target, datetime.now(UTC))
    else:
        drawn = draw_list(result.views, query.all_namespaces)
    if result.error:
        return Group(terminal.line((f"What follows is out of date: {result.error}\n", "red")), drawn)
    return drawn


def _print(console: Console, query: StatusQuery, result: StatusResult, output_format: Output) -> None:
    if output_format is Output.TABLE:
        with console.capture() as drawn:
            console.print(_draw(console, query, result), soft_wrap=True)  # so that a command can be copied
        print("\n".join(text.rstrip() for text in drawn.get().splitlines()), flush=True)
    else:  # the shape follows from the arguments alone, so that scripts can rely on it
        items = [view.to_json() for view in result.views]
        terminal.print_document(items[0] if query.name or query.url else {"items": items}, output_format)
