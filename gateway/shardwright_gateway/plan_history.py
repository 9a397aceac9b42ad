"""The history of plans that /status shows."""

from collections import deque

from shardwright.api.plan import ReplicaPlan
from shardwright.records import Json

MAX_CHANGES = 20
_SHARD_KEYS = {"node", "rank", "layer_start", "layer_end", "weights", "link"}


class PlanHistory:
    """The latest plans that this gateway was told of, each with its cause."""

    def __init__(self) -> None:
        self._changes: deque[Json] = deque(maxlen=MAX_CHANGES)  # newest first

    def record(self, plans: list[ReplicaPlan], now: float) -> None:
        """Adds the new ones among `plans`, which are oldest first. A plan comes again whenever its figures change."""
        for plan in plans:
            if self._changes and plan.epoch <= self._changes[0]["epoch"]:
                continue
            shards = [
                shard.model_dump(mode="json", by_alias=True, exclude_none=True, include=_SHARD_KEYS)
                for shard in plan.shards
            ]
            change = {"epoch": plan.epoch, "at": int(now), "reason": plan.reason, "shards": shards}
            if plan.replica:
                change["replica"] = plan.replica
            self._changes.appendleft(change)

    def to_json(self) -> list[Json]:
        return list(self._changes)
