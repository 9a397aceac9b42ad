"""`shardwright status`."""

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

_EVERY_SECONDS = 1


@dataclass(frozen=True)
class Question:
    name: str | None
    target: Target
    everywhere: bool
    url: str | None
    api_key: str | None


@dataclass(frozen=True)
class Look:
    views: list[ModelView]
    namespace: str | None = None  # where they were looked for
    error: str | None = None  # why they may be out of date


def show_status(question: Question, watch: bool, form: Output) -> None:
    if sum(map(bool, (question.name, question.everywhere, question.url))) > 1:
        raise ShardwrightError("give only one of NAME, --all-namespaces and --url")
    asyncio.run(_show(question, watch, form))


async def _show(question: Question, watch: bool, form: Output) -> None:
    output = terminal.console()
    async with aclosing(_looks(question)) as looks:
        look = await anext(looks)
        if watch and form is Output.TABLE and output.is_terminal and not output.is_dumb_terminal:
            with Live(_draw(output, question, look), console=output, auto_refresh=False) as live:
                async for look in looks:
                    live.update(_draw(output, question, look), refresh=True)
        _print(output, question, look, form)
        while watch:
            before, look = look, await anext(looks)
            if look.error and look.error != before.error:
                terminal.console(stderr=True).print(f"error: {look.error}", soft_wrap=True)
            elif not look.error and look != before:
                print({Output.TABLE: "\n", Output.YAML: "---\n"}.get(form, ""), end="")
                _print(output, question, look, form)


async def _looks(question: Question) -> AsyncGenerator[Look]:
    """For ever. Only the first may fail: a watch outlasts a server that is away, and a token that expires."""
    look = None
    while True:
        try:
            async with aclosing(_from_gateway(question) if question.url else _from_cluster(question)) as looks:
                async for look in looks:
                    yield look
                    await asyncio.sleep(_EVERY_SECONDS)
        except ShardwrightError as error:
            if look is None:
                raise
            yield Look(look.views, look.namespace, str(error))
            await asyncio.sleep(_EVERY_SECONDS)


async def _from_gateway(question: Question) -> AsyncGenerator[Look]:
    endpoint = Endpoint(read_url(question.url or ""), question.api_key)
    while True:
        yield Look([ModelView.of_gateway(await endpoint.get("/status"), endpoint.url)])


async def _from_cluster(question: Question) -> AsyncGenerator[Look]:
    from shardwright_cli.client.cluster import open_cluster  # slow to import, and --url does without it

    async with open_cluster(question.target) as cluster:
        while True:
            name, everywhere = question.name, question.everywhere
            models = [await cluster.model(name)] if name else await cluster.models(everywhere)
            events = await cluster.events(models[0]) if len(models) == 1 and not everywhere else None
            yield Look(
                [ModelView.of_cluster(model, events) for model in models], None if everywhere else cluster.namespace
            )


def _draw(output: Console, question: Question, look: Look) -> RenderableType:
    drawn: RenderableType
    if not look.views:
        flags = Target(None, question.target.context, question.target.kubeconfig).flags()
        elsewhere = f"Namespace {look.namespace} has no model; {PROGRAM} status -A{flags} looks in all namespaces."
        drawn = terminal.line(elsewhere if look.namespace else "There is no model; apply an InferenceCluster.")
    elif len(look.views) == 1 and not question.everywhere:
        drawn = draw_model(output, look.views[0], question.target, datetime.now(UTC))
    else:
        drawn = draw_list(look.views, question.everywhere)
    return Group(terminal.line((f"What follows is out of date: {look.error}\n", "red")), drawn) if look.error else drawn


def _print(output: Console, question: Question, look: Look, form: Output) -> None:
    if form is Output.TABLE:
        with output.capture() as drawn:
            output.print(_draw(output, question, look), soft_wrap=True)  # so that a command can be copied
        print("\n".join(text.rstrip() for text in drawn.get().splitlines()), flush=True)
    else:  # the shape follows from the arguments alone, so that scripts can rely on it
        items = [view.to_json() for view in look.views]
        terminal.print_document(items[0] if question.name or question.url else {"items": items}, form)
