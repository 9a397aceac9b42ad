"""Saying why nothing fits, and what would. Each cure that names a setting has been tried."""

from dataclasses import replace

from shardwright.api.spec import MAX_SHARDS, Mode, Parallelism, Precision, Spec, Strategy
from shardwright.errors import NoFitError
from shardwright.quantity import MIB, counted, format_bytes
from shardwright_operator.planner.inventory.devices import usable
from shardwright_operator.planner.inventory.nodes import DevicePool
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.search import MemoryLimits
from shardwright_operator.planner.strategies import SplitTask, even_ranges
from shardwright_operator.planner.tensor_parallel.shares import ShareCounts

_SHORTEST_CONTEXT = 256


def explain(request: PlanRequest, task: SplitTask) -> str:
    precision, headroom = request.limits.precisions[-1], request.limits.headroom_percent
    most = ShareCounts.of(request.profile).largest_group if request.mode is Mode.TENSOR else MAX_SHARDS
    devices, wanted = task.devices[: task.count or most], task.count or request.group_size
    pools = [d.pool for d in devices] or list(request.offered.pools)
    budgets = [d.budget for d in devices] or [pool.budget for pool in pools for _ in range(pool.units)]
    nodes = len({pool.node for pool in pools})
    needs = _needs(request.limits, pools, task.count or len(devices) or 1)
    offered = sum(usable(budget, headroom) for budget in budgets)
    offer = f"{counted(nodes, 'node')} offer{'s' * (nodes == 1)} {format_bytes(offered)}"
    offer += f" after {headroom}% headroom" * bool(headroom)
    if not nodes:
        problem = "no node can be used"
    elif needs > offered:
        problem = f"{offer}, {format_bytes(needs - offered)} short"
    elif len(devices) < wanted:
        problem = (
            f"there is room for only {len(devices)} of {counted(wanted, 'shard')}, each of which takes a GPU "
            f"of its own or {format_bytes(request.smallest_shard(gpu=False))} at the least"
        )
    else:
        problem = f"though {offer}, {_why_no_cut(request, task)}"
    cures = ["add a node or free memory", *_cures(request, task)]
    message = f"the model does not fit: it needs {format_bytes(needs)} at {precision}, but {problem}; "
    return message + ", or ".join(cures) + _absentees(request)


def _needs(limits: MemoryLimits, pools: list[DevicePool], shards: int) -> int:
    """What the model takes on so many shards. Any beyond the pools are taken to be like the last."""
    kinds = [limits.on(pool) for pool in pools[:shards]] or [limits.footprint]
    first, *others = kinds + kinds[-1:] * (shards - len(kinds))
    return int(first.memory[limits.precisions[-1]][0, -1]) + sum(sizes.overhead for sizes in others)


def _absentees(request: PlanRequest) -> str:
    # The nodes that the current plan has lost explain the most.
    used = {shard.node for shard in request.current.shards} if request.current else set()
    excluded = sorted(request.offered.excluded, key=lambda item: item.node not in used)
    shown = [f"{item.node} ({item.reason})" for item in excluded[:3]]
    shown += [f"{len(excluded) - 3} more"] * (len(excluded) > 3)
    return f". Left out: {', '.join(shown)}" if shown else ""


def _why_no_cut(request: PlanRequest, task: SplitTask) -> str:
    ranges = request.spec.ranges
    if not ranges and request.spec.placement.strategy is Strategy.EVEN and task.count and request.mode is Mode.PIPELINE:
        ranges = even_ranges(request.limits.footprint.cuts, task.count)
    limits = request.limits
    memory = limits.on(task.devices[0].pool).memory[limits.precisions[-1]]
    if ranges and not task.pinned:
        ranges = sorted(ranges, key=lambda span: -memory[span])
    for (start, end), device in zip(ranges, task.devices, strict=False):
        needed = int(limits.on(device.pool).memory[limits.precisions[-1]][start, end])
        if (short := needed - usable(device.budget, limits.headroom_percent)) > 0:
            return f"layers {start}-{end} need {format_bytes(needed)} and {device.node} is {format_bytes(short)} short"
    # Bisect for the least that every device would have to grow by.
    request, low, high = _quick(request, request.spec), 0, 10 * int(memory[0, -1])
    while high - low > max(high // 16, MIB):
        middle = (low + high) // 2
        grown = [replace(device, budget=device.budget + middle) for device in task.devices]
        found = request.layout(replace(task, limits=request.limits, devices=grown))
        low, high = (low, middle) if found else (middle, high)
    pieces = "layers" if request.mode is Mode.PIPELINE else "heads and blocks"
    return f"whole {pieces} leave gaps, and each device is about {format_bytes(high)} short"


def _quick(request: PlanRequest, spec: Spec) -> PlanRequest:
    """Whether it fits is all that matters here, and Pack finds whatever Fastest or Proportional would."""
    strategy = Strategy.EVEN if spec.placement.strategy is Strategy.EVEN else Strategy.PACK
    placement = spec.placement.model_copy(update={"strategy": strategy})
    quantization = spec.quantization.model_copy(update={"preferred": spec.quantization.minimum})
    return replace(
        request, spec=spec.model_copy(update={"placement": placement, "quantization": quantization}), current=None
    )


def _halves(number: int) -> list[int]:
    return [number >> shift for shift in range(1, number.bit_length())]


def _cures(request: PlanRequest, task: SplitTask) -> list[str]:
    spec = request.spec
    if spec.placement.shard_count:  # after a loss there may be fewer
        spec = spec.model_copy(update={"placement": spec.placement.model_copy(update={"shard_count": task.count})})

    def fits(**changes: object) -> bool:
        trial = _quick(request, spec.model_copy(update=changes))
        try:
            return trial.layout(trial.task()) is not None
        except NoFitError:
            return False

    cures = []
    for precision in list(Precision)[spec.quantization.minimum.rank + 1 :]:
        if fits(quantization=spec.quantization.model_copy(update={"minimum": precision})):
            cures.append(f"set spec.quantization.minimum to {precision}")
            break
    tokens = 2 ** ((request.cache_tokens - 1).bit_length() - 1)
    while tokens >= _SHORTEST_CONTEXT:
        if fits(cache_tokens=tokens, model=spec.model.model_copy(update={"max_seq_len": 0})):
            settings = ["spec.model.maxSeqLen"] * (tokens < request.max_seq_len)
            settings += ["spec.cacheTokens"] * bool(spec.cache_tokens)
            cache = format_bytes(request.limits.footprint.cache_bytes)
            cures.append(f"lower {' and '.join(settings)} to {tokens} (the cache takes {cache})")
            break
        tokens //= 2
    if request.slots and request.slots > 1 and fits(max_concurrency=1):
        most = next(count for count in _halves(request.slots) if count == 1 or fits(max_concurrency=count))
        cures.append(f"lower spec.maxConcurrency to {most}")
    if spec.shards and fits(shards=[]):
        cures.append("remove spec.shards")
    elif spec.placement.shard_count and fits(placement=spec.placement.model_copy(update={"shard_count": None})):
        cures.append("remove spec.placement.shardCount")
    uneven = spec.placement.model_copy(update={"strategy": Strategy.FASTEST})
    if spec.placement.strategy is Strategy.EVEN and fits(placement=uneven):
        cures.append("set spec.placement.strategy to Fastest")
    if request.mode is not Mode.PIPELINE and fits(parallelism=Parallelism()):
        cures.append("remove spec.parallelism")
    return cures
