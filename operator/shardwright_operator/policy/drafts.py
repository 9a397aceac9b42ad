"""The draft model that a spec names: what gateways have found of it, and why a model may serve without it."""

from collections.abc import Iterable

from shardwright.api.caches import model_digest
from shardwright.api.plan import ModelRef, ReplicaPlan
from shardwright.api.spec import Spec
from shardwright.api.status import InspectedDraft, Status
from shardwright.errors import UnsuitableDraftError
from shardwright.protocol.control import GatewayReport, Problem
from shardwright.protocol.packed_profiles import unpacked
from shardwright_operator.planner.cost.speculation import DraftModel
from shardwright_operator.policy.observation import Observation

_WITHOUT_DRAFT = "it serves without its draft model"


def inspected_draft(observation: Observation, model: ModelRef) -> InspectedDraft | None:
    """Returns what is known of the spec's draft as one for `model`. Once it has been read, its source may go away."""
    status = observation.status
    asked = status.pinned_draft(observation.spec)
    if asked is None:
        return None
    reports = (probe.report for probe in observation.members.values())

    def relevant(*findings: InspectedDraft | None) -> list[InspectedDraft]:
        for_model = (each for each in findings if each and each.target_digest == model_digest(model))
        return [each for each in for_model if _is_resolved_from(each.model, asked)]

    reported = relevant(*(report.draft for report in reports if isinstance(report, GatewayReport)))
    stored = relevant(status.draft, status.served.draft if status.served else None)
    usable = (each for each in stored + reported if draft_model(each))
    failed = (each for each in reported + stored if each.reason)
    return next(usable, None) or next(failed, None)


def _is_resolved_from(ref: ModelRef, asked: ModelRef) -> bool:
    return asked in (ref, ref.model_copy(update={"commit": None}))


def draft_model(draft: InspectedDraft | None) -> DraftModel | None:
    profile = unpacked(draft.profile) if draft and draft.profile else None
    return DraftModel(draft.model, profile) if draft and profile else None


def refusal(draft: InspectedDraft | None) -> Problem | None:
    """A draft that can never work is a mistake in the spec. One that cannot be read may only be out of reach."""
    if draft and draft.reason == UnsuitableDraftError.reason:
        return Problem(reason=draft.reason, message=draft.message or "")
    return None


def to_inspect(spec: Spec, status: Status) -> ModelRef | None:
    """Returns the draft that gateways should read, unless status already has all that they would find."""
    return None if draft_model(status.draft) else status.pinned_draft(spec)


def why_unused(observation: Observation, draft: InspectedDraft | None, plans: Iterable[ReplicaPlan]) -> str | None:
    """Returns why plans that should speculate with a draft model do not."""
    for plan in plans:
        if plan.draft:
            shard = plan.drafting_shard
            report = observation.worker_report(shard.worker)
            if report and report.draft_problem:
                return f"{_WITHOUT_DRAFT}, which {shard.node} cannot load: {report.draft_problem.message}"
        elif draft and draft.message and not refusal(draft):
            return f"{_WITHOUT_DRAFT}: {draft.message}"
    return None
