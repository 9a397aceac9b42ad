"""A model's pipeline drawn in text, and a list of models."""

from collections.abc import Iterator
from datetime import datetime
from itertools import zip_longest

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from shardwright.api.plan import CPU, ReplicaPlan, Shard, ShardState
from shardwright.api.spec import Precision, Quantization
from shardwright.api.status import ASLEEP, SCALED_TO_ZERO
from shardwright.quantity import format_bytes
from shardwright_cli.client.view import ModelView
from shardwright_cli.flags import Target
from shardwright_cli.render.advice import advise
from shardwright_cli.render.tables import excluded_lines, layers_of
from shardwright_cli.render.terminal import bar, line

_BAR, _PROGRESS_BAR = 10, 20
_HEADINGS = ("NODE", "DEVICE", "LAYERS", "WEIGHTS", "MEMORY", "STATE")
_STATES = {
    ShardState.HEALTHY: "green",
    ShardState.DEGRADED: "yellow",
    ShardState.RECOVERING: "cyan",
    ShardState.FAILED: "red",
    None: "dim",
}


def draw_model(output: Console, view: ModelView, target: Target, now: datetime) -> Group:
    sections: list[list[RenderableType]] = [list(_heading(view)), list(_trouble(view, target))]
    parts = [part for plan in (view.previous_plan, view.plan) if plan for part in plan.split()]
    for part in sorted(parts, key=lambda part: (part.replica, part.epoch)):
        sections.append(list(_plan(output, part, view.quantization, parts)))
    if view.excluded:
        sections.append([line(("Left out", "bold")), *(line(f"  {text}") for text in excluded_lines(view.excluded))])
    if view.events:
        sections.append([line(("Latest changes", "bold")), _events(view, now)])
    return Group(*[part for section in sections if section for part in (Text(), *section)][1:])


def draw_list(views: list[ModelView], with_namespaces: bool) -> Table:
    headings = ["NAMESPACE"] * with_namespaces + ["NAME", "MODEL", "SHARDS", "PRECISION", "STATE"]
    table = Table(*headings, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for view in views:
        shards = view.plan.shards if view.plan else []
        size = [str(len(shards)), view.plan.precision.value] if view.plan and shards else ["", ""]
        why = view.holds("Stalled") or (view.ready and view.holds("Degraded"))
        reason = why.reason if why else None if view.ready or view.reason == SCALED_TO_ZERO else view.reason
        state = line(_verdict(view), f" ({reason})" if reason else "")
        table.add_row(*[view.namespace] * with_namespaces, view.name, view.source, *size, state)
    return table


def _verdict(view: ModelView) -> tuple[str, str]:
    if view.reason == SCALED_TO_ZERO:
        return "Off", "dim"
    if view.reason == ASLEEP:
        return "Asleep", "cyan"
    if view.ready:
        return "Ready", "yellow" if view.holds("Degraded") or view.holds("Stalled") else "green"
    return "Not ready", "red" if view.holds("Stalled") else "yellow"


def _heading(view: ModelView) -> Iterator[Text]:
    yield line((view.name, "bold"), f" in {view.namespace}: " if view.namespace else ": ", _verdict(view))
    context = f", a context of {view.plan.max_seq_len} tokens" if view.plan else ""
    load = view.requests and f"{view.requests.running} running, {view.requests.waiting} waiting"
    if load and view.tokens_per_second is not None:
        load += f", {view.tokens_per_second:.1f} tokens/s"
    for name, value in (("Model", view.source and view.source + context), ("API", view.endpoint), ("Requests", load)):
        if value:
            yield line((f"{name:<10}", "dim"), value)


def _trouble(view: ModelView, target: Target) -> Iterator[Text]:
    if view.message:
        yield line(("Why: ", "bold"), view.message)
    for kind, style in (("Stalled", "red"), ("Degraded", "yellow"), ("Reconciling", "cyan")):
        if (condition := view.holds(kind)) and condition.message != view.message:
            yield line((f"{kind}: ", style), condition.message)
    if view.outdated:
        yield line(("Out of date: ", "yellow"), "the operator has not seen the latest spec yet")
    if advice := advise(view, target):
        yield line(("What to do: ", "bold"), advice[0])
        if advice[1]:
            yield line(f"  {advice[1]}")


def _plan(output: Console, plan: ReplicaPlan, limits: Quantization, among: list[ReplicaPlan]) -> Iterator[Text]:
    epochs = [other.epoch for other in among if other.replica == plan.replica]
    title = f"Replica {plan.replica}, epoch" if any(other.replica for other in among) else "Epoch"
    role = " (serves until the next is loaded)" * (plan.epoch < max(epochs)) + " (next)" * (plan.epoch > min(epochs))
    role = role if plan.draining_since is None else " (lets its answers end)"
    yield line((f"{title} {plan.epoch}", "bold"), role, f": {plan.reason}" if plan.reason else "")
    yield from _pipeline(output, plan.shards, limits)


def _pipeline(output: Console, shards: list[Shard], limits: Quantization) -> Iterator[Text]:
    """From the gateway down through the shards, and back to it."""
    ring, dot, wire, arrow = "o*|v" if output.options.ascii_only else "○●│▼"
    rows = [[line((heading, "dim")) for heading in _HEADINGS], *(_cells(output, shard) for shard in shards)]
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    # A cloud's nodes have long names, which then get a line of their own.
    stacked = sum(widths) + 2 * len(widths) > output.width

    def laid_out(cells: list[Text]) -> Text:
        padded = [cell + " " * (width - cell.cell_len) for cell, width in zip(cells, widths, strict=True)]
        text = Text("  ").join(padded[stacked:])
        text.rstrip()
        return text

    yield line("  ") + laid_out(rows[0])
    yield line((f"{ring} gateway", "dim"))
    for shard, cells, following in zip_longest(shards, rows[1:], shards[1:]):
        mark, below = line((f"{dot} ", _STATES[shard.state])), line((f"{wire} ", "dim"))
        if stacked:
            yield mark + cells[0]
        yield (below if stacked else mark) + laid_out(cells)
        if (progress := shard.progress) and progress.total_bytes:
            filled = bar(output, progress.loaded_bytes / progress.total_bytes, _PROGRESS_BAR, "green")
            sizes = f"{format_bytes(progress.loaded_bytes)} of {format_bytes(progress.total_bytes)}"
            yield below + "loading " + filled + f" {progress.percent}%, {sizes}"
        carries = f"link at {shard.link}" if following else "tokens to the gateway"
        if following and following.rank:
            carries = f"sums with its group at {shard.group_link}"
        ratio = "" if shard.delivery_ratio is None else f", delivers {shard.delivery_ratio:.1%}"
        yield line((f"{wire if following else arrow}   {carries}{ratio}", _link_style(shard.delivery_ratio, limits)))


def _cells(output: Console, shard: Shard) -> list[Text]:
    device = shard.device or ("CPU" if shard.resource == CPU else shard.resource)
    memory = f" {format_bytes(shard.memory_bytes)} of {format_bytes(shard.budget_bytes)}"
    return [
        line((shard.node, "bold")),
        line("CPU" if device.startswith("CPU") else device),
        line(layers_of(shard)),
        line((shard.weights.value, "" if shard.weights is Precision.FULL else "yellow")),
        bar(output, shard.memory_bytes / max(shard.budget_bytes, 1), _BAR) + memory,
        line((shard.state or "", _STATES[shard.state])),
    ]


def _link_style(ratio: float | None, limits: Quantization) -> str:
    if ratio is None:
        return "dim"
    return "green" if ratio >= limits.int8_below else "yellow" if ratio >= limits.int4_below else "red"


def _events(view: ModelView, now: datetime) -> Table:
    table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    table.add_column(justify="right", no_wrap=True, style="dim")
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for event in view.events:
        age = _age((now - event.time).total_seconds())
        table.add_row(f"{age} ago", line((event.reason, "yellow" * event.warning)), event.message)
    return table


def _age(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"
