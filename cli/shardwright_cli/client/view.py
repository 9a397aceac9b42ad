"""How a model stands, in one shape whether a cluster or a gateway told of it."""

from contextlib import suppress

from pydantic import AwareDatetime

from shardwright.api.plan import Exclusion, Plan
from shardwright.api.spec import Quantization, shown_source
from shardwright.api.status import ASLEEP, Condition, Status
from shardwright.errors import ShardwrightError
from shardwright.records import Json, Record

UNSEEN, UNREADABLE = "Unseen", "Unreadable"  # reasons of ours, beside the operator's
_MOST_EVENTS = 8


class ModelEvent(Record):
    time: AwareDatetime
    reason: str
    message: str
    warning: bool = False


class RequestCounts(Record):
    running: int
    waiting: int


class ModelView(Record):
    name: str
    namespace: str | None = None
    source: str | None = None
    endpoint: str | None = None
    ready: bool
    reason: str | None = None
    message: str = ""  # why it is not ready
    outdated: bool = False  # the operator has yet to see the latest spec
    conditions: list[Condition] = []
    plan: Plan | None = None
    previous_plan: Plan | None = None
    excluded: list[Exclusion] = []
    events: list[ModelEvent] = []  # oldest first
    quantization: Quantization = Quantization()
    requests: RequestCounts | None = None
    tokens_per_second: float | None = None

    @classmethod
    def of_cluster(cls, model: Json, events: list[Json] | None = None) -> "ModelView":
        metadata = model["metadata"]
        known = {"name": metadata["name"], "namespace": metadata["namespace"], "events": _latest(events or [])}
        known["source"] = shown_source(model["spec"]["model"]["source"])
        with suppress(ValueError):  # a spec that the operator refuses is what a user most needs to see
            known["quantization"] = Quantization.model_validate(model["spec"].get("quantization", {}))
        try:
            status = Status.read(model.get("status", {}))
        except ShardwrightError as error:  # which must not hide the other models of a list
            return cls(**known, ready=False, reason=UNREADABLE, message=str(error))
        if not (ready := status.condition("Ready")):
            return cls(**known, ready=False, reason=UNSEEN, message="the operator has not seen it yet")
        return cls(
            **known,
            endpoint=status.endpoint,
            ready=status.holds("Ready"),
            reason=ready.reason,
            message="" if status.holds("Ready") else ready.message,
            outdated=status.observed_generation < metadata["generation"],
            conditions=status.conditions,
            plan=status.plan and status.plan.shown(),
            previous_plan=status.previous_plan and status.previous_plan.shown(),
            excluded=status.excluded or (status.plan.excluded if status.plan else []),
        )

    @classmethod
    def of_gateway(cls, status: Json, url: str) -> "ModelView":
        """From /status, whose `plan` is the one that serves."""
        try:
            plan, following = status["plan"], status.get("nextPlan")
            unready = [c for c in status.get("conditions", []) if c["type"] == "Ready" and c["status"] == "False"]
            why = unready[0] if unready and not status["ready"] else {"message": status["message"]}
            if status.get("asleep"):
                why = {"reason": ASLEEP, "message": status["message"]}
            changes = [
                {
                    "time": change["at"],
                    "reason": "Planned",
                    "message": f"epoch {change['epoch']}, because {change['reason']}",
                }
                for change in status.get("changes", [])[:_MOST_EVENTS]
            ]
            return cls.model_validate(
                status
                | {
                    "name": status["name"] or "a new gateway",
                    "endpoint": f"{url}/v1",
                    "reason": why.get("reason"),
                    "message": why["message"],
                    **_by_age(plan, following),
                    "excluded": status.get("excluded") or (following or plan or {}).get("excluded", []),
                    "events": changes[::-1],
                    "tokensPerSecond": status.get("recent", {}).get("tokensPerSecond"),
                }
            )
        except (AttributeError, LookupError, TypeError, ValueError):
            raise ShardwrightError(f"{url} does not answer /status as a gateway does; check --url") from None

    def holds(self, kind: str) -> Condition | None:
        return next((item for item in self.conditions if item.type == kind and item.status == "True"), None)


def _by_age(plan: Json | None, following: Json | None) -> Json:
    """As status has them: each replica's newest pipeline, and those that serve meanwhile."""
    now, coming = ({p.replica: p for p in Plan.model_validate(x).split()} if x else {} for x in (plan, following))
    previous = (now[replica] for replica in now.keys() & coming.keys())
    return {"plan": Plan.joined((now | coming).values()), "previousPlan": Plan.joined(previous)}


def _latest(events: list[Json]) -> list[ModelEvent]:
    """Times are in whole seconds. Within one, the names that the operator gives are in order."""
    dated = [(item.get("lastTimestamp") or item["metadata"]["creationTimestamp"], item) for item in events]
    dated.sort(key=lambda pair: (pair[0], pair[1]["metadata"]["name"]))
    return [
        ModelEvent(
            time=time,
            reason=item.get("reason", ""),
            message=item.get("message", ""),
            warning=item.get("type") == "Warning",
        )
        for time, item in dated[-_MOST_EVENTS:]
    ]
