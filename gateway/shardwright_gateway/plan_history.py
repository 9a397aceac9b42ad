"""The latest plans that this gateway was told of, each with its cause."""

from collections import deque

from shardwright.api.plan import ReplicaPlan
from shardwright.records import Json

MAX_CHANGES = 20
_SHARD_KEYS = {"node", "rank", "layer_start", "layer_end", "weights", "link"}


class PlanHistory:
    def __init__(self) -> None:
        self._changes: deque[Json] = deque(maxlen=MAX_CHANGES)

    def note(self, plans: list[ReplicaPlan], now: float) -> None:
        """`plans` are oldest first. Each comes again whenever something is observed of it."""
        for plan in plans:
            if not self._changes or plan.epoch > self._changes[0]["epoch"]:
                shards = [
                    shard.model_dump(mode="json", by_alias=True, exclude_none=True, include=_SHARD_KEYS)
                    for shard in plan.shards
                ]
                change = {"epoch": plan.epoch, "at": int(now), "reason": plan.reason, "shards": shards}
                self._changes.appendleft(change | ({"replica": plan.replica} if plan.replica else {}))

    def to_json(self) -> list[Json]:
        """Newest first."""
        return list(self._changes)
