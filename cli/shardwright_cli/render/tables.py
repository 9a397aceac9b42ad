"""The tables of `plan`, `run` and `bench`."""

from collections import defaultdict
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from shardwright.api.plan import CPU, Exclusion, Plan, Shard
from shardwright.api.spec import shown_source
from shardwright.quantity import counted, format_bytes
from shardwright.records import Json
from shardwright_cli.render.terminal import bar, line, print_text

_BAR_WIDTH = 16
_NODES_NAMED = 8


def print_plan(console: Console, plan: Plan) -> None:
    has_replicas = len(plan.pipelines) > 1
    size = counted(len(plan.shards), "shard")
    headings = ["Node", "Device", "Layers", "Weights", "Memory", ""]
    if has_replicas:
        size += f" in {len(plan.pipelines)} replicas"
        headings.insert(0, "Replica")
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
    for pipeline in plan.pipelines:
        for shard in pipeline.shards:
            cells = [
                shard.node,
                "CPU" if shard.resource == CPU else shard.resource,
                layers_of(shard),
                shard.weights.value,
                f"{format_bytes(shard.memory_bytes)} of {format_bytes(shard.budget_bytes)}",
            ]
            if has_replicas:
                cells.insert(0, str(pipeline.replica))
            table.add_row(*map(line, cells), bar(console, shard.memory_bytes / shard.budget_bytes, _BAR_WIDTH))
    title = f"{shown_source(plan.model.source)}: {size}, a context of {plan.max_seq_len} tokens"
    print_text(console, title, style="bold")
    console.print(table)
    print_excluded(console, plan.excluded)


def layers_of(shard: Shard) -> str:
    return shard.span if shard.rank is None else f"{shard.span}, rank {shard.rank}"


def print_excluded(console: Console, excluded: list[Exclusion]) -> None:
    if excluded:
        console.print("Left out:", style="bold")
    for text in excluded_lines(excluded):
        print_text(console, f"  {text}")


def excluded_lines(excluded: list[Exclusion]) -> Iterator[str]:
    """Yield a line for each reason, with the nodes that it excludes."""
    by_reason = defaultdict(list)
    for item in excluded:
        by_reason[item.reason].append(item.node)
    for reason, nodes in by_reason.items():
        more = f" and {len(nodes) - _NODES_NAMED} more" if len(nodes) > _NODES_NAMED else ""
        yield f"{', '.join(nodes[:_NODES_NAMED])}{more}: {reason}"


def print_load(console: Console, results: Json) -> None:
    counts = f"{results['failed']} failed, {results['retries']} retried"
    console.print(f"{counted(results['requests'], 'request')} in {results['seconds']:.1f} s ({counts})", style="bold")
    if results["tokensPerSecond"] is None:
        return
    per_stream = f", {results['streamTokensPerSecond']:.1f} in each stream" if results["streamTokensPerSecond"] else ""
    console.print(f"{results['tokensPerSecond']:.1f} tokens/s in all{per_stream}")
    table = Table("Milliseconds", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("Median", "99th percentile", "Longest"):
        table.add_column(heading, justify="right")
    for name, percentiles in (("To the first token", results["firstTokenMs"]), ("Between tokens", results["gapMs"])):
        if percentiles:
            table.add_row(name, *(f"{value:.1f}" for value in percentiles.values()))
    console.print(table)
