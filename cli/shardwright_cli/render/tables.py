"""Plans and measurements, for a person."""

from collections import defaultdict
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from shardwright.api.plan import CPU, Exclusion, Plan, Shard
from shardwright.api.spec import shown_source
from shardwright.quantity import counted, format_bytes
from shardwright.records import Json
from shardwright_cli.render.terminal import bar

_BAR = 16
_NODES_NAMED = 8


def print_plan(output: Console, plan: Plan) -> None:
    source = shown_source(plan.model.source)
    several = len(plan.pipelines) > 1
    size = counted(len(plan.shards), "shard") + f" in {len(plan.pipelines)} replicas" * several
    title = f"{source}: {size}, a context of {plan.max_seq_len} tokens"
    headings = ["Replica"] * several + ["Node", "Device", "Layers", "Weights", "Memory", ""]
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
    for replica, shard in ((pipeline.replica, shard) for pipeline in plan.pipelines for shard in pipeline.shards):
        table.add_row(
            *[str(replica)] * several,
            shard.node,
            "CPU" if shard.resource == CPU else shard.resource,
            layers_of(shard),
            shard.weights.value,
            f"{format_bytes(shard.memory_bytes)} of {format_bytes(shard.budget_bytes)}",
            bar(output, shard.memory_bytes / shard.budget_bytes, _BAR),
        )
    output.print(title, style="bold", soft_wrap=True)
    output.print(table)
    print_excluded(output, plan.excluded)


def layers_of(shard: Shard) -> str:
    return shard.span if shard.rank is None else f"{shard.span}, rank {shard.rank}"


def print_excluded(output: Console, excluded: list[Exclusion]) -> None:
    if excluded:
        output.print("Left out:", style="bold")
    for text in excluded_lines(excluded):
        output.print(f"  {text}", soft_wrap=True)


def excluded_lines(excluded: list[Exclusion]) -> Iterator[str]:
    by_reason = defaultdict(list)
    for item in excluded:
        by_reason[item.reason].append(item.node)
    for reason, nodes in by_reason.items():
        more = f" and {len(nodes) - _NODES_NAMED} more" if len(nodes) > _NODES_NAMED else ""
        yield f"{', '.join(nodes[:_NODES_NAMED])}{more}: {reason}"


def print_load(output: Console, found: Json) -> None:
    counts = f"{found['failed']} failed, {found['retries']} retried"
    output.print(f"{counted(found['requests'], 'request')} in {found['seconds']:.1f} s ({counts})", style="bold")
    if found["tokensPerSecond"] is None:
        return
    each = f", {found['streamTokensPerSecond']:.1f} in each stream" if found["streamTokensPerSecond"] else ""
    output.print(f"{found['tokensPerSecond']:.1f} tokens/s in all{each}")
    table = Table("Milliseconds", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("Median", "99th percentile", "Longest"):
        table.add_column(heading, justify="right")
    for name, spread in (("To the first token", found["firstTokenMs"]), ("Between tokens", found["gapMs"])):
        if spread:
            table.add_row(name, *(f"{value:.1f}" for value in spread.values()))
    output.print(table)
