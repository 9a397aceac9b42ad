"""The message for a model that does not fit: why not, and what would help. Each remedy that it names has been tried."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from shardwright.api.plan import Exclusion
from shardwright.api.spec import MAX_SHARDS, CachePrecision, ExpertPlacement, Mode, Parallelism, Precision, Strategy
from shardwright.errors import NoFitError
from shardwright.quantity import MIB, counted, format_bytes
from shardwright_operator.planner.cost.limits import MemoryLimits
from shardwright_operator.planner.fitting import can_hold, steps_for
from shardwright_operator.planner.inventory.devices import PlannedDevice, after_headroom
from shardwright_operator.planner.inventory.pools import DevicePool
from shardwright_operator.planner.layouts import split_task
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.strategies import SplitTask, even_ranges
from shardwright_operator.planner.tensor_parallel.shares import ShareCounts

_SHORTEST_CONTEXT = 256
_NODES_NAMED = 3


def explain_shortfall(request: PlanRequest) -> str:
    """Explains it on the terms where all has given way. Raises NoFitError if the spec names unusable nodes."""
    request = request.on(steps_for(request)[-1])
    task = split_task(request)
    limits = request.limits
    most_shards = ShareCounts.of(request.profile).largest_group if request.mode is Mode.TENSOR else MAX_SHARDS
    devices = task.devices[: task.shard_count or most_shards]
    if devices:
        pools = [device.pool for device in devices]
        budgets = [device.budget for device in devices]
    else:  # all are too small, but what they offer is still worth telling
        pools = list(request.offered.pools)
        budgets = [pool.budget for pool in pools for _ in range(pool.units)]
    needed = _needed_bytes(limits, pools, task.shard_count or len(devices) or 1)
    offered = sum(after_headroom(budget, limits.headroom_percent) for budget in budgets)

    nodes = len({pool.node for pool in pools})
    offer = f"{counted(nodes, 'node')} {'offers' if nodes == 1 else 'offer'} {format_bytes(offered)}"
    ram = sum(map(limits.ram_for_experts, devices))
    if for_table := min(ram, limits.table_bytes(limits.lowest_precision)):
        offer += f" and {format_bytes(for_table)} of RAM for its lookup table"
        offered += for_table
        ram -= for_table
    if limits.precisions_with_experts_in_ram and ram:
        offer += f" and {format_bytes(ram)} of RAM for experts"
        offered += min(ram, int(limits.footprint.experts[limits.lowest_precision][0, -1]))
    if limits.headroom_percent:
        offer += f" after {limits.headroom_percent}% headroom"
    wanted = task.shard_count or request.group_size
    if not nodes:
        problem = "no node can be used"
    elif lack := _lack_of_ram_for_table(limits, devices):
        problem = lack
    elif needed > offered:
        problem = f"{offer}, {format_bytes(needed - offered)} short"
    elif len(devices) < wanted:
        problem = (
            f"there is room for only {len(devices)} of {counted(wanted, 'shard')}, each of which takes a GPU "
            f"of its own or {format_bytes(request.smallest_shard_bytes(gpu=False))} at the least"
        )
    else:
        problem = f"{_why_no_split(request, task)}, though {offer}"
    remedies = ", or ".join(["add a node or free memory", *_remedies(request, task)])
    at = str(limits.lowest_precision)
    if request.terms.max_seq_len < request.best_terms.max_seq_len:
        at += f" with a context of {request.terms.max_seq_len} tokens"
    return (
        f"the model does not fit: it needs {format_bytes(needed)} at {at}, but {problem}; "
        f"{remedies}{_excluded_nodes(request)}"
    )


def _lack_of_ram_for_table(limits: MemoryLimits, devices: Sequence[PlannedDevice]) -> str | None:
    """Says so if no device could be the first, for want of RAM for the model's lookup table."""
    table = limits.table_bytes(limits.lowest_precision)
    rooms = [
        limits.ram_for_experts(device)
        if device.pool.is_gpu and not device.pool.shares_host_memory
        else after_headroom(device.budget, limits.headroom_percent)
        for device in devices
    ]
    if not rooms or max(rooms) >= table:
        return None
    return (
        f"its first shard's node must hold a lookup table of {format_bytes(table)} in RAM, "
        f"and none has more than {format_bytes(max(rooms))} for it"
    )


def _needed_bytes(limits: MemoryLimits, pools: list[DevicePool], shards: int) -> int:
    """Returns what the model takes on so many shards. Any beyond the pools are taken to be like the last."""
    footprints = [limits.footprint_on(pool) for pool in pools[:shards]] or [limits.footprint]
    footprints += [footprints[-1]] * (shards - len(footprints))
    first, *others = footprints
    whole = first.memory[limits.lowest_precision] + first.tables_in_ram[limits.lowest_precision]
    return int(whole[0, -1]) + sum(other.overhead for other in others)


def _excluded_nodes(request: PlanRequest) -> str:
    # The nodes that the current plan has lost explain the most.
    used = {shard.node for shard in request.current.shards} if request.current else set()
    advice = {pool.node: pool.advice for pool in request.offered.pools if pool.advice}
    partly_used = (Exclusion(node=node, reason=text) for node, text in advice.items())
    excluded = sorted([*request.offered.excluded, *partly_used], key=lambda item: item.node not in used)
    shown = [f"{item.node} ({item.reason})" for item in excluded[:_NODES_NAMED]]
    if len(excluded) > _NODES_NAMED:
        shown.append(f"{len(excluded) - _NODES_NAMED} more")
    return f". Left out: {', '.join(shown)}" if shown else ""


def _why_no_split(request: PlanRequest, task: SplitTask) -> str:
    """Says why the model cannot be split over devices that have enough memory in total."""
    limits, spec = request.limits, request.spec
    ranges = spec.ranges
    if not ranges and spec.placement.strategy is Strategy.EVEN and task.shard_count and request.mode is Mode.PIPELINE:
        ranges = even_ranges(limits.footprint.boundaries, task.shard_count)
    memory = limits.footprint_on(task.devices[0].pool).memory[limits.lowest_precision]
    if ranges and not task.pinned:
        ranges = sorted(ranges, key=lambda span: -memory[span])
    for (start, end), device in zip(ranges, task.devices, strict=False):
        needed = int(limits.footprint_on(device.pool).memory[limits.lowest_precision][start, end])
        short = needed - after_headroom(device.budget, limits.headroom_percent)
        if short > 0:
            return f"layers {start}-{end} need {format_bytes(needed)} and {device.node} is {format_bytes(short)} short"

    # Bisect for the least that every device would have to grow by.
    too_little, enough = 0, 10 * int(memory[0, -1])
    while enough - too_little > max(enough // 16, MIB):
        extra = (too_little + enough) // 2
        grown = [replace(device, budget=device.budget + extra) for device in task.devices[:MAX_SHARDS]]
        if can_hold(request, replace(task, devices=grown)):
            enough = extra
        else:
            too_little = extra
    units = "layers" if request.mode is Mode.PIPELINE else "heads and blocks"
    return f"whole {units} leave gaps, and each device is about {format_bytes(enough)} short"


def _remedies(request: PlanRequest, task: SplitTask) -> list[str]:
    """Returns the changes to the spec of which each alone would make the model fit."""
    spec = request.spec
    if spec.placement.shard_count:  # after a loss there may be fewer
        placement = spec.placement.model_copy(update={"shard_count": task.shard_count})
        spec = spec.model_copy(update={"placement": placement})

    def fits(**changes: object) -> bool:
        trial = replace(request, spec=spec.model_copy(update=changes), current=None, trial_terms=None)
        trial = trial.on(steps_for(trial)[-1])
        try:
            return can_hold(trial, split_task(trial))
        except NoFitError:
            return False

    remedies = []
    for precision in list(Precision)[spec.quantization.minimum.rank + 1 :]:
        if fits(quantization=spec.quantization.model_copy(update={"minimum": precision})):
            remedies.append(f"set spec.quantization.minimum to {precision}")
            break
    int8_cache = spec.quantization.model_copy(update={"cache": CachePrecision.INT8})
    if request.terms.cache_precision is Precision.FULL and fits(quantization=int8_cache):
        remedies.append("set spec.quantization.cache to Int8")
    experts_in_ram = spec.placement.model_copy(update={"experts_in_ram": ExpertPlacement.AUTO})
    if experts_in_ram != spec.placement and fits(placement=experts_in_ram):
        remedies.append("set spec.placement.expertsInRam to Auto")
    if shorter_context := _shorter_context(request, fits):
        remedies.append(shorter_context)
    if request.slots and request.slots > 1 and fits(max_concurrency=1):
        concurrency = request.slots // 2
        while concurrency > 1 and not fits(max_concurrency=concurrency):
            concurrency //= 2
        remedies.append(f"lower spec.maxConcurrency to {concurrency}")
    if spec.shards and fits(shards=[]):
        remedies.append("remove spec.shards")
    elif spec.placement.shard_count and fits(placement=spec.placement.model_copy(update={"shard_count": None})):
        remedies.append("remove spec.placement.shardCount")
    if count := _shard_count_with_spare_ram(request, task, fits):
        remedies.append(f"set spec.placement.shardCount to {count}, which puts layers on the CPUs beside the GPUs")
    uneven = spec.placement.model_copy(update={"strategy": Strategy.FASTEST})
    if spec.placement.strategy is Strategy.EVEN and fits(placement=uneven):
        remedies.append("set spec.placement.strategy to Fastest")
    if request.mode is not Mode.PIPELINE and fits(parallelism=Parallelism()):
        remedies.append("remove spec.parallelism")
    return remedies


def _shard_count_with_spare_ram(request: PlanRequest, task: SplitTask, fits: Callable[..., bool]) -> int | None:
    """Where the spec keeps a model on GPUs, the RAM beside them takes whole layers only if it is asked to."""
    spare_pools = sum(pool.spare for pool in request.offered.pools)
    if request.terms.beside_gpus or request.shard_count or request.mode is not Mode.PIPELINE or not spare_pools:
        return None
    for count in dict.fromkeys([len(task.devices) + 1, len(task.devices) + spare_pools]):
        placement = request.spec.placement.model_copy(update={"shard_count": count})
        if count <= min(MAX_SHARDS, len(request.profile.cuts) - 1) and fits(placement=placement):
            return count
    return None


def _shorter_context(request: PlanRequest, fits: Callable[..., bool]) -> str | None:
    """Names the largest power of two, below the present number of tokens, for which the KV cache would fit."""
    spec = request.spec
    tokens = 2 ** ((request.terms.cache_tokens - 1).bit_length() - 1)
    while tokens >= _SHORTEST_CONTEXT:
        if fits(cache_tokens=tokens, model=spec.model.model_copy(update={"max_seq_len": 0})):
            settings = []
            if tokens < request.terms.max_seq_len:
                settings.append("spec.model.maxSeqLen")
            if spec.cache_tokens:
                settings.append("spec.cacheTokens")
            cache_size = format_bytes(request.limits.footprint.cache_bytes)
            return f"lower {' and '.join(settings)} to {tokens} (the cache takes {cache_size})"
        tokens //= 2
    return None
