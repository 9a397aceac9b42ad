"""What to expect of a plan before anything is downloaded: its speed, and the bytes that each node will fetch."""

from shardwright.api.plan import ReplicaPlan
from shardwright.records import Record
from shardwright_operator.planner.cost.timing import Timing
from shardwright_operator.planner.layouts import group_planner
from shardwright_operator.planner.overlap import bytes_to_fetch
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.search import PlannedShard
from shardwright_operator.planner.strategies import SplitTask
from shardwright_operator.planner.tensor_parallel.grouping import groups_of

_GATEWAY_SECONDS = 1e-3  # a token's way to the gateway and back, and the gateway's own work
# A prefill is bound by arithmetic, which is taken to go with the speed of decoding: operations for each byte of that.
_GPU_OPERATIONS_PER_BYTE = 80
_CPU_OPERATIONS_PER_BYTE = 10
_EXPERTS_SLOWDOWN = 3  # each expert gets few of a step's tokens, so its products are less efficient
_PCIE_BYTES_PER_SECOND = 12e9
_LINK_BYTES_PER_SECOND = 1e9 / 8  # a link's bandwidth is not measured


class Estimate(Record):
    """The speeds that a plan should reach, and what it takes to load."""

    decode_tokens_per_second: float  # of one request with a short context
    prompt_tokens_per_second: float  # of a prompt of a few thousand tokens
    measured: bool  # whether decoding rests on workers' measurements, and not only on the devices' sizes
    fetch_bytes: dict[str, int]  # by node


def estimate(request: PlanRequest, plan: ReplicaPlan) -> Estimate:
    shards = request.planned_shards(plan)
    task = SplitTask(request.limits, Timing(request.inventory, request.measurements), devices=[])
    return Estimate(
        decode_tokens_per_second=1 / (group_planner(request, task).token_seconds(shards) + _GATEWAY_SECONDS),
        prompt_tokens_per_second=prompt_tokens_per_second(request, plan),
        measured=task.timing.has_measured([shard.device.pool for shard in shards]),
        fetch_bytes=dict(bytes_to_fetch(request.current, plan, request)),
    )


def prompt_tokens_per_second(request: PlanRequest, plan: ReplicaPlan) -> float:
    """The shards work on a prompt's steps side by side, so the slowest device or link sets the pace."""
    timing = Timing(request.inventory, request.measurements)
    groups = groups_of(request.planned_shards(plan))
    seconds: dict[object, float] = {}  # for one token, by what is busy meanwhile
    for group in groups:
        pool = group[0].device.pool
        device = group[0].device.name if pool.is_gpu else pool.node
        own = max(_prefill_seconds(request, timing, shard, plan.step_tokens) for shard in group) / len(group)
        if len({shard.device.node for shard in group}) > 1:
            all_reduces = request.limits.footprint.all_reduces[group[0].start, group[0].end]
            own += int(all_reduces) * request.profile.link_bytes_per_token / _LINK_BYTES_PER_SECOND
        seconds[device] = seconds.get(device, 0) + own
    if len({group[0].device.node for group in groups}) > 1:
        seconds["link", 0] = request.profile.link_bytes_per_token / _LINK_BYTES_PER_SECOND
    return 1 / max(*seconds.values(), 1e-9)


def _prefill_seconds(request: PlanRequest, timing: Timing, shard: PlannedShard, step_tokens: int) -> float:
    """Returns the time for one token of a long prompt, if the shard had its layers whole."""
    pool, precision = shard.device.pool, shard.precision
    operations = 0.0
    for layer in request.profile.layers[shard.start : shard.end]:
        work = layer.work(precision)
        if pool.is_gpu:
            work += (_EXPERTS_SLOWDOWN - 1) * layer.expert_work(precision)
        operations += 2 * layer.parameters * work / max(layer.weights[precision], 1)
    operations_per_byte = _GPU_OPERATIONS_PER_BYTE if pool.is_gpu else _CPU_OPERATIONS_PER_BYTE
    in_ram = int(request.limits.footprint.experts[precision][shard.start, shard.start + shard.experts_in_ram])
    return operations / (timing.speed(pool) * operations_per_byte) + in_ram / _PCIE_BYTES_PER_SECOND / step_tokens
