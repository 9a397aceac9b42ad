"""What a user should hear of a plan before running it."""

from itertools import groupby

from shardwright.api.plan import CPU, ReplicaPlan
from shardwright_operator.planner.cost.timing import Timing
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.strategies import SplitTask
from shardwright_operator.planner.tensor_parallel.grouping import SUM_SECONDS
from shardwright_operator.planner.tensor_parallel.membership import longest_trip


def warnings_about(request: PlanRequest, plan: ReplicaPlan) -> list[str]:
    """`plan` has one pipeline."""
    task = SplitTask(request.limits, Timing(request.inventory, request.measurements), [])
    grouping, warnings = request.grouping(task), []
    for _, members in groupby(request.cuts_of(plan), lambda cut: cut.start):
        group = list(members)
        if len(group) > 1 and len(pools := {cut.device.pool for cut in group}) == 1 and pools.pop().resource == CPU:
            warnings.append(
                f"the {len(group)} shards of layers {group[0].start}-{group[0].end} share the cores of "
                f"{group[0].device.node}, which one shard would use as well; "
                "spec.parallelism.mode Pipeline should be faster"
            )
            continue
        # In a pipeline the same devices would do about the same work, but one after another.
        saved = sum(grouping.computing([cut]) for cut in group) - grouping.computing(group)
        if len(group) == 1 or saved > (spent := grouping.summing(group)):
            continue
        start, end = group[0].start, group[0].end
        sums, trip = int(request.limits.footprint.sums[start, end]), longest_trip(task, [cut.device for cut in group])
        limit = 2 * (saved / sums - SUM_SECONDS)
        pays = f"only with round trips below {limit * 1000:.2g} ms" if limit > 0 else "on no link, for so small a model"
        warnings.append(
            f"the links are too slow for tensor parallelism to pay in layers {start}-{end} on "
            f"{', '.join(dict.fromkeys(cut.device.node for cut in group))}: with round trips of about "
            f"{trip * 1000:.2g} ms, a token's {sums} sums take {spent * 1000:.1f} ms and save {saved * 1000:.1f} ms. "
            f"It would pay {pays}; spec.parallelism.mode Pipeline should be faster"
        )
    return warnings
