"""Dividing a node's RAM between its GPUs for a model whose first shard holds a large lookup table there."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from shardwright_operator.planner.inventory.devices import PlannedDevice


def with_ram_for_table(
    devices: list[PlannedDevice], table_sizes: Sequence[int], worker_bytes: int, holder: str | None
) -> list[PlannedDevice]:
    """Gives one GPU of each node the RAM for the table, and shares out the rest evenly. Even shares might all lack it.

    `table_sizes` are those at each allowed precision, best first, and `worker_bytes` is what any GPU's worker needs.
    The GPU is `holder`, which has the table now, or else the node's first.
    """
    by_node = defaultdict[str, list[PlannedDevice]](list)
    for device in devices:
        if device.ram_budget:
            by_node[device.node].append(device)
    budgets: dict[str, int] = {}
    for gpus in by_node.values():
        total = sum(gpu.ram_budget for gpu in gpus)
        table = next((size for size in table_sizes if size + len(gpus) * worker_bytes <= total), 0)
        if table:
            chosen = next((gpu for gpu in gpus if gpu.name == holder), gpus[0])
            budgets |= {gpu.name: (total - table) // len(gpus) + (table if gpu is chosen else 0) for gpu in gpus}
    return [replace(device, ram_budget=budgets.get(device.name, device.ram_budget)) for device in devices]
