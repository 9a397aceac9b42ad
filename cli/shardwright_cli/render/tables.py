"""The tables of `plan`, `run` and `bench`."""

from collections import defaultdict
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from shardwright.api.plan import CPU, Exclusion, Plan, Shard
from shardwright.api.spec import shown_source
from shardwright.quantity import GIB, counted, format_bytes
from shardwright.records import Json
from shardwright_cli.machines import DEFAULT_RAM, Machine
from shardwright_cli.render import terms
from shardwright_cli.render.terminal import bar, line, print_text

_BAR_WIDTH = 10
_NODES_NAMED = 8


def print_machines(console: Console, machines: list[Machine], is_default_ram: bool) -> None:
    note = f", with the default of {DEFAULT_RAM // GIB} GiB of RAM in each (see --ram)" if is_default_ram else ""
    console.print(f"Machines{note}:", style="bold")
    for machine in machines:
        print_text(console, f"  {machine}")
    console.print()


def print_plan(console: Console, plan: Plan) -> None:
    has_replicas = len(plan.pipelines) > 1
    size = counted(len(plan.shards), "shard")
    if has_replicas:
        size += f" in {len(plan.pipelines)} replicas"
    title = f"{shown_source(plan.model.source)}: {size}, {terms.context_of(plan)}"
    print_text(console, title if has_replicas else f"{title}, {terms.cache_of(plan.split()[0])}", style="bold")
    console.print(_shard_table(console, plan))
    for replica_plan in plan.split():
        if has_replicas:
            limits = f"a context of {replica_plan.max_seq_len} tokens, {terms.cache_of(replica_plan)}"
            print_text(console, f"Replica {replica_plan.replica}: {limits}", style="bold")
        for shard in (shard for shard in replica_plan.shards if shard.experts_in_ram):
            print_text(console, f"{shard.node} keeps {terms.experts_of(shard)} in host RAM.")
        for text in filter(None, [terms.kv_stores_of(replica_plan), terms.speculation_of(replica_plan)]):
            print_text(console, text)
        if replica_plan.concessions:
            console.print(f"{terms.GAVE_WAY}:", style="bold")
        for concession in replica_plan.concessions or []:
            print_text(console, f"  {concession}")
    print_excluded(console, plan.excluded)


def _shard_table(console: Console, plan: Plan) -> Table:
    """Make a row for each shard. A column that would say nothing is left out."""
    rows = []
    for pipeline in plan.pipelines:
        for shard in pipeline.shards:
            cells = {
                "Replica": str(pipeline.replica) if len(plan.pipelines) > 1 else "",
                "Node": shard.node,
                "Device": "CPU" if shard.resource == CPU else shard.resource,
                "Layers": layers_of(shard),
                "Weights": shard.weights.value,
                "Memory": f"{format_bytes(shard.memory_bytes)} of {format_bytes(shard.budget_bytes)}",
                "": bar(console, shard.memory_bytes / shard.budget_bytes, _BAR_WIDTH),
                "Host RAM": format_bytes(shard.host_memory_bytes) if shard.host_memory_bytes else "",
            }
            rows.append({heading: line(cell) if isinstance(cell, str) else cell for heading, cell in cells.items()})
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    widths = [max(len(heading), *(row[heading].cell_len for row in rows)) for heading in headings]
    if sum(widths) + 2 * len(widths) > console.width:  # the bars only repeat the figures
        headings.remove("")
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(row[heading] for heading in headings))
    return table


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
