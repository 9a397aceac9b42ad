"""The text drawings of `status`: one model's pipelines, or a list of models."""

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
from shardwright_cli.render import terms
from shardwright_cli.render.advice import advise
from shardwright_cli.render.tables import excluded_lines, layers_of
from shardwright_cli.render.terminal import bar, line

_MEMORY_BAR_WIDTH = 10
_PROGRESS_BAR_WIDTH = 20
_HEADINGS = ("NODE", "DEVICE", "LAYERS", "WEIGHTS", "MEMORY", "STATE")
_STATE_STYLES = {
    ShardState.HEALTHY: "green",
    ShardState.DEGRADED: "yellow",
    ShardState.RECOVERING: "cyan",
    ShardState.FAILED: "red",
    None: "dim",
}


def draw_model(console: Console, view: ModelView, target: Target, now: datetime) -> Group:
    sections: list[list[RenderableType]] = [list(_heading(view)), list(_problems(view, target))]
    replica_plans = [each for plan in (view.previous_plan, view.plan) if plan for each in plan.split()]
    for replica_plan in sorted(replica_plans, key=lambda plan: (plan.replica, plan.epoch)):
        title = _plan_title(replica_plan, replica_plans)
        limits = line((f"  A context of {replica_plan.max_seq_len} tokens, and {terms.cache_of(replica_plan)}", "dim"))
        sections.append([title, limits, *_pipeline(console, replica_plan.shards, view.quantization)])
        if speculation := terms.speculation_of(replica_plan):
            sections.append([line(speculation)])
        if concessions := replica_plan.concessions:
            sections.append([line((terms.GAVE_WAY, "bold")), *(line(f"  {each}") for each in concessions)])
    if view.excluded:
        sections.append([line(("Left out", "bold")), *(line(f"  {text}") for text in excluded_lines(view.excluded))])
    if view.events:
        sections.append([line(("Latest changes", "bold")), _events(view, now)])
    rows: list[RenderableType] = []
    for section in sections:
        if rows and section:
            rows.append(Text())
        rows += section
    return Group(*rows)


def draw_list(views: list[ModelView], with_namespaces: bool) -> Table:
    headings = ["NAME", "MODEL", "SHARDS", "PRECISION", "STATE"]
    if with_namespaces:
        headings.insert(0, "NAMESPACE")
    table = Table(*headings, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for view in views:
        cells = [view.name, view.source or ""]
        if with_namespaces:
            cells.insert(0, view.namespace or "")
        if view.plan and view.plan.shards:
            cells += [str(len(view.plan.shards)), view.plan.precision.value]
        else:
            cells += ["", ""]
        reason = _reason_in_list(view)
        table.add_row(*map(line, cells), line(_readiness(view), f" ({reason})" if reason else ""))
    return table


def _reason_in_list(view: ModelView) -> str | None:
    if stalled := view.holds("Stalled"):
        return stalled.reason
    if view.ready:
        degraded = view.holds("Degraded")
        return degraded.reason if degraded else None
    return None if view.reason == SCALED_TO_ZERO else view.reason


def _readiness(view: ModelView) -> tuple[str, str]:
    """Return the word for the model's state, and its style."""
    if view.reason == SCALED_TO_ZERO:
        return "Off", "dim"
    if view.reason == ASLEEP:
        return "Asleep", "cyan"
    if view.ready:
        return "Ready", "yellow" if view.holds("Degraded") or view.holds("Stalled") else "green"
    return "Not ready", "red" if view.holds("Stalled") else "yellow"


def _heading(view: ModelView) -> Iterator[Text]:
    yield line((view.name, "bold"), f" in {view.namespace}: " if view.namespace else ": ", _readiness(view))
    model = view.source
    if model and view.plan:
        model += f", {terms.context_of(view.plan)}"
    requests = None
    if view.requests:
        requests = f"{view.requests.running} running, {view.requests.waiting} waiting"
        if view.tokens_per_second is not None:
            requests += f", {view.tokens_per_second:.1f} tokens/s"
    protected = None
    if view.protection and (running := view.protection.running_tokens):
        tokens = view.protection.protected_tokens
        protected = f"{tokens} of {running} running tokens ({100 * tokens // running}%) would outlive a worker"
    for name, value in (("Model", model), ("API", view.endpoint), ("Requests", requests), ("Protected", protected)):
        if value:
            yield line((f"{name:<10}", "dim"), value)


def _problems(view: ModelView, target: Target) -> Iterator[Text]:
    if view.message:
        yield line(("Why: ", "bold"), view.message)
    for kind, style in (
        ("Stalled", "red"),
        ("Degraded", "yellow"),
        ("CacheLimited", "yellow"),
        ("Reconciling", "cyan"),
    ):
        condition = view.holds(kind)
        if condition and condition.message != view.message:
            yield line((f"{kind}: ", style), condition.message)
    if view.outdated:
        yield line(("Out of date: ", "yellow"), "the operator has not seen the latest spec yet")
    if advice := advise(view, target):
        sentence, command = advice
        yield line(("What to do: ", "bold"), sentence)
        if command:
            yield line(f"  {command}")


def _plan_title(plan: ReplicaPlan, all_plans: list[ReplicaPlan]) -> Text:
    epochs = [other.epoch for other in all_plans if other.replica == plan.replica]
    has_replicas = any(other.replica for other in all_plans)
    title = f"Replica {plan.replica}, epoch" if has_replicas else "Epoch"
    role = ""
    if plan.epoch < max(epochs):
        role += " (serves until the next is loaded)"
    if plan.epoch > min(epochs):
        role += " (next)"
    if plan.draining_since is not None:
        role = " (lets its answers end)"
    return line((f"{title} {plan.epoch}", "bold"), role, f": {plan.reason}" if plan.reason else "")


def _pipeline(console: Console, shards: list[Shard], thresholds: Quantization) -> Iterator[Text]:
    """Draw the pipeline from the gateway down through the shards, and back to the gateway."""
    circle, dot, wire, arrow = "o*|v" if console.options.ascii_only else "○●│▼"
    rows = [[line((heading, "dim")) for heading in _HEADINGS], *(_cells(console, shard) for shard in shards)]
    widths = [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]
    # A cloud's nodes have long names, which then get a line of their own.
    stacked = sum(widths) + 2 * len(widths) > console.width

    def laid_out(cells: list[Text]) -> Text:
        padded = [cell + " " * (width - cell.cell_len) for cell, width in zip(cells, widths, strict=True)]
        text = Text("  ").join(padded[1:] if stacked else padded)
        text.rstrip()
        return text

    yield line("  ") + laid_out(rows[0])
    yield line((f"{circle} gateway", "dim"))
    for shard, cells, next_shard in zip_longest(shards, rows[1:], shards[1:]):
        mark = line((f"{dot} ", _STATE_STYLES[shard.state]))
        below = line((f"{wire} ", "dim"))
        if stacked:
            yield mark + cells[0]
            yield below + laid_out(cells)
        else:
            yield mark + laid_out(cells)
        if shard.host_memory_bytes:
            experts = f", with {terms.experts_of(shard)}" if shard.experts_in_ram else ""
            yield below + f"{format_bytes(shard.host_memory_bytes)} of host RAM{experts}"
        progress = shard.progress
        if progress and progress.total_bytes:
            filled = bar(console, progress.loaded_bytes / progress.total_bytes, _PROGRESS_BAR_WIDTH, "green")
            sizes = f"{format_bytes(progress.loaded_bytes)} of {format_bytes(progress.total_bytes)}"
            yield below + "loading " + filled + f" {progress.percent}%, {sizes}"
        link = f"{wire if next_shard else arrow}   {_link_text(shard, next_shard)}"
        yield line((link, _link_style(shard.delivery_ratio, thresholds)))


def _link_text(shard: Shard, next_shard: Shard | None) -> str:
    if not next_shard:
        text = "tokens to the gateway"
    elif next_shard.rank:  # they are ranks of one tensor-parallel group, so the link carries the all-reduce
        text = f"sums with its group at {shard.group_link}"
    else:
        text = f"link at {shard.link}"
    if shard.delivery_ratio is not None:
        text += f", delivers {shard.delivery_ratio:.1%}"
    return text


def _cells(console: Console, shard: Shard) -> list[Text]:
    device = shard.device or ("CPU" if shard.resource == CPU else shard.resource)
    memory = f" {format_bytes(shard.memory_bytes)} of {format_bytes(shard.budget_bytes)}"
    return [
        line((shard.node, "bold")),
        line("CPU" if device.startswith("CPU") else device),
        line(layers_of(shard)),
        line((shard.weights.value, "" if shard.weights is Precision.FULL else "yellow")),
        bar(console, shard.memory_bytes / max(shard.budget_bytes, 1), _MEMORY_BAR_WIDTH) + memory,
        line((shard.state or "", _STATE_STYLES[shard.state])),
    ]


def _link_style(ratio: float | None, thresholds: Quantization) -> str:
    if ratio is None:
        return "dim"
    if ratio >= thresholds.int8_below:
        return "green"
    return "yellow" if ratio >= thresholds.int4_below else "red"


def _events(view: ModelView, now: datetime) -> Table:
    table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    table.add_column(justify="right", no_wrap=True, style="dim")
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for event in view.events:
        age = _age((now - event.time).total_seconds())
        table.add_row(f"{age} ago", line((event.reason, "yellow" if event.warning else "")), line(event.message))
    return table


def _age(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"
