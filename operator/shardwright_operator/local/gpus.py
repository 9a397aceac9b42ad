"""This machine's GPUs, as an inventory. A device pool's resource is ggml's name for its card, such as CUDA0."""

import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from itertools import cycle, islice

from shardwright.api.plan import CPU
from shardwright.api.spec import Mode, Spec
from shardwright.protocol.local_gpus import GPU_VARIABLE, OFF, LocalGpu, LocalGpus
from shardwright.quantity import MIB
from shardwright.runtime import logs
from shardwright_operator.local.machine import node_names
from shardwright_operator.planner.inventory.pools import DevicePool, Inventory, gpu_speed

_LISTING_SECONDS = 60
_CUDA = "CUDA"
_CUDA_CONTEXT_BYTES = 512 * MIB  # about what a process takes of a card before it allocates anything


def find_cards(environment: Mapping[str, str]) -> LocalGpus:
    """List the GPUs that a worker with this environment would find."""
    if environment.get(GPU_VARIABLE, "").lower() == OFF:
        return LocalGpus(why_none=f"{GPU_VARIABLE} is {OFF}")
    command = [sys.executable, "-P", "-m", "shardwright_worker.list_gpus"]
    try:
        listing = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=_LISTING_SECONDS
        )
    except subprocess.TimeoutExpired:
        return LocalGpus(why_none=f"the GPU's driver did not answer in {_LISTING_SECONDS} s; check it")
    # A driver may print lines of its own.
    if reports := [line for line in listing.stdout.splitlines() if line.startswith('{"found"')]:
        return LocalGpus.model_validate_json(reports[-1])
    failure = f"exit code {listing.returncode} {logs.last_line(listing.stderr)}".strip()
    return LocalGpus(why_none=f"listing the GPUs failed ({failure}); check the driver")


def gpu_inventory(spec: Spec, cards: list[LocalGpu], host_bytes: int) -> Inventory:
    """Build an inventory with one worker for each card.

    If the manifest asks for more workers than that, they divide the memory of the cards that have most.
    """
    free = {
        card.name: min(card.free_bytes, host_bytes) if card.shares_host_memory else card.free_bytes for card in cards
    }
    nodes = _node_of_each_worker(spec, len(cards))
    workers_on = Counter[str]()  # by card
    units = Counter[tuple[str, str]]()  # by node and card

    def preference(card: str) -> tuple[bool, int]:
        is_unused = workers_on[card] == 0
        return is_unused, free[card] // (workers_on[card] + 1)

    for node in nodes:
        card = max(free, key=preference)
        workers_on[card] += 1
        units[node, card] += 1

    pools = []
    host_budget = host_bytes // len(nodes)
    for (node, card), count in sorted(units.items()):
        # What is free was measured beside one context, that of the process that listed the cards.
        context_bytes = (workers_on[card] - 1) * _CUDA_CONTEXT_BYTES if card.startswith(_CUDA) else 0
        budget = max(free[card] - context_bytes, 0) // workers_on[card]
        speed = gpu_speed(free[card])
        pools.append(DevicePool(node, card, count, budget, speed, max_workers=count, host_budget=host_budget))
    return Inventory(tuple(pools))


def _node_of_each_worker(spec: Spec, cards: int) -> list[str]:
    names = node_names(spec)
    if named := [shard.node for shard in spec.shards if shard.node]:
        return named + list(islice(cycle(names), len(spec.shards) - len(named)))
    fewest = 1 if spec.parallelism.mode is Mode.PIPELINE else spec.parallelism.group_size or 2
    workers = max((spec.shard_count or fewest) * len(names), cards)
    return list(islice(cycle(names), workers))


def card_environment(resource: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that give a worker the card of its device pool, and no other."""
    if resource == CPU:
        return {}
    if not resource.startswith(_CUDA):
        # Vulkan's own variable counts devices that ggml leaves out, so its numbers are not those in ggml's names.
        return {GPU_VARIABLE: resource}
    number = int(resource.removeprefix(_CUDA))
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    own = visible.split(",")[number].strip() if visible else str(number)
    return {"CUDA_VISIBLE_DEVICES": own, GPU_VARIABLE: f"{_CUDA}0"}
