"""What to expect of a plan before anything is downloaded: its speeds, and the bytes that each node will fetch."""

from dataclasses import replace
from itertools import combinations, pairwise

from shardwright.api.plan import ReplicaPlan
from shardwright.api.spec import Precision
from shardwright.records import Record
from shardwright_operator.planner.cost.timing import Timing
from shardwright_operator.planner.cost.workload import PipelineTimes, Workload
from shardwright_operator.planner.inventory.pools import DevicePool
from shardwright_operator.planner.layouts import group_planner, task_without_devices
from shardwright_operator.planner.overlap import bytes_to_fetch
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.search import PlannedShard
from shardwright_operator.planner.tensor_parallel.grouping import groups_of

_GATEWAY_SECONDS = 1e-3  # a token's way to the gateway and back, and the gateway's own work
_SHORT_PROMPT_TOKENS = 4096


class Estimate(Record):
    """The speeds that a plan should reach without speculative decoding, and what it takes to load."""

    decode_tokens_per_second: float  # of one request with a short context
    prompt_tokens_per_second: float  # of a prompt of a few thousand tokens
    long_prompt_tokens: int
    long_prompt_seconds: float
    streams: int
    stream_tokens: int  # the context of each
    throughput_tokens_per_second: float  # of all streams together
    measured: bool  # whether decoding rests on workers' measurements, and not only on the devices' sizes
    link_bytes_per_second: int | None  # of its slowest link between nodes, if it has any
    link_measured: bool
    fetch_bytes: dict[str, int]  # by node


def estimate(request: PlanRequest, plan: ReplicaPlan) -> Estimate:
    shards = request.planned_shards(plan)
    task = task_without_devices(request)

    def at(context: int) -> tuple[Workload, PipelineTimes]:
        workload = Workload(request.profile, context, request.spec.max_concurrency, plan.step_tokens)
        return workload, group_planner(request, replace(task, workload=workload)).times(shards)

    workload, times = at(plan.max_seq_len)
    _, with_short_prompt = at(min(plan.max_seq_len, _SHORT_PROMPT_TOKENS))
    slowest = _slowest_link(task.timing, shards)
    to_fetch = bytes_to_fetch(request.current, plan, request)
    to_fetch[plan.drafting_shard.node] += _draft_bytes_to_fetch(request, plan)
    return Estimate(
        decode_tokens_per_second=1 / (times.decode + _GATEWAY_SECONDS),
        prompt_tokens_per_second=1 / max(with_short_prompt.prefill, 1e-9),
        long_prompt_tokens=workload.prompt_tokens,
        long_prompt_seconds=workload.prompt_tokens * times.prefill,
        streams=workload.streams,
        stream_tokens=workload.stream_tokens,
        throughput_tokens_per_second=workload.streams / (times.under_load + _GATEWAY_SECONDS),
        measured=task.timing.has_measured([shard.device.pool for shard in shards]),
        link_bytes_per_second=int(task.timing.bandwidth(*slowest)) if slowest else None,
        link_measured=bool(slowest and task.timing.measured_bandwidth(*slowest)),
        fetch_bytes=dict(to_fetch),
    )


def _slowest_link(timing: Timing, shards: list[PlannedShard]) -> tuple[DevicePool, DevicePool] | None:
    groups = groups_of(shards)
    pairs = [*pairwise(group[0] for group in groups), *(pair for group in groups for pair in combinations(group, 2))]
    links = [(a.device.pool, b.device.pool) for a, b in pairs if a.device.node != b.device.node]
    return min(links, key=lambda link: timing.bandwidth(*link), default=None)


def _draft_bytes_to_fetch(request: PlanRequest, plan: ReplicaPlan) -> int:
    current, node = request.current, plan.drafting_shard.node
    if not (plan.draft and request.draft):
        return 0
    if current and current.draft and (current.draft.model, current.drafting_shard.node) == (plan.draft.model, node):
        return 0
    profile, stored = request.draft.profile, Precision.FULL
    tables = profile.embedding[stored] + profile.head[stored] - profile.tied[stored]
    return tables + sum(layer.weights[stored] for layer in profile.layers)
