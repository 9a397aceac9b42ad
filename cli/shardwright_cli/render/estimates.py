"""The answer of `plan` to "how fast?": the expected speeds, and how long the download takes."""

from collections.abc import Mapping

from rich.console import Console

from shardwright.quantity import format_bytes
from shardwright_cli.render.terminal import print_text
from shardwright_operator.planner.explain.estimate import Estimate

_LINE_MEGABITS = 100


def print_estimates(console: Console, by_replica: Mapping[int, Estimate]) -> None:
    console.print("Estimates:", style="bold")
    for replica, estimate in by_replica.items():
        prefix = f"replica {replica}: " if len(by_replica) > 1 else ""
        basis = "from what its workers have measured" if estimate.measured else "from the devices' sizes alone"
        decode, prompt = map(_rounded, (estimate.decode_tokens_per_second, estimate.prompt_tokens_per_second))
        print_text(console, f"  Decoding  {prefix}about {decode} tokens/s for one request, {basis}")
        if estimate.streams > 1:
            each = f"{estimate.streams} requests at once, with {estimate.stream_tokens} tokens of context each"
            throughput = _rounded(estimate.throughput_tokens_per_second)
            print_text(console, f"            {prefix}about {throughput} tokens/s in all for {each}")
        whole = f"{_duration(estimate.long_prompt_seconds)} for one of {estimate.long_prompt_tokens} tokens"
        print_text(console, f"  Prompts   {prefix}about {prompt} tokens/s, and {whole}")
        if estimate.link_bytes_per_second:
            megabits = _rounded(8 * estimate.link_bytes_per_second / 1e6)
            basis = "as measured" if estimate.link_measured else "assumed until workers have measured it"
            print_text(console, f"  Links     {prefix}{megabits} Mbit/s on the slowest, {basis}")
    by_node = {node: size for each in by_replica.values() for node, size in each.fetch_bytes.items() if size}
    if not by_node:
        print_text(console, "  Download  nothing, since the workers have loaded all that they need")
        return
    total = sum(by_node.values())
    time = _duration(8 * total / (_LINE_MEGABITS * 1e6))
    print_text(console, f"  Download  {format_bytes(total)}, which takes about {time} at {_LINE_MEGABITS} Mbit/s")
    print_text(console, f"            {', '.join(f'{format_bytes(size)} by {node}' for node, size in by_node.items())}")


def _rounded(figure: float) -> str:
    """Keep two digits, since more would claim too much."""
    return f"{float(f'{figure:.2g}'):.10g}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
