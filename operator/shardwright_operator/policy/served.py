"""The last spec that served: remembering it, planning from it, and returning to it when an update fails."""

from dataclasses import replace

from shardwright.api.plan import ModelRef, ReplicaPlan
from shardwright.api.spec import Spec, ToolFormatName
from shardwright.api.status import FailedUpdate, ServedSpec, Status
from shardwright.protocol.control import GatewayReport
from shardwright.protocol.packed_profiles import packed, unpacked
from shardwright.records import digest
from shardwright_operator.planner.request import PlanRequest, served_context
from shardwright_operator.policy.drafts import draft_model, inspected_draft, refusal
from shardwright_operator.policy.health import SLOWEST_START_SECONDS, HealthByWorker
from shardwright_operator.policy.observation import Contact, Observation


def report_on_wanted_model(observation: Observation) -> GatewayReport | None:
    """Returns the gateway's report, if it is about the model that is wanted now."""
    report, wanted = observation.gateway_report, observation.wanted_model
    reported = report.model if report else None
    if reported and wanted.commit is None:
        reported = reported.model_copy(update={"commit": None})
    return report if reported == wanted else None


def newest_request(observation: Observation) -> PlanRequest | None:
    """Returns what the newest spec asks the planner for, or None until its model and its draft have been read."""
    report, served = report_on_wanted_model(observation), observation.status.served
    model: ModelRef | None = None
    profile = None
    # In an upgrade, a plan from the old gateway's profile could requantize a model that has no need of that.
    if report and report.model and report.profile and report.profile.is_complete:
        model, profile = report.model, report.profile
    elif served and served.model == observation.wanted_model:
        model, profile = served.model, unpacked(served.profile)
    if model is None or profile is None:
        return None
    draft = inspected_draft(observation, model)
    if observation.spec.draft and (draft is None or refusal(draft)):
        return None
    request = PlanRequest(observation.spec, model, profile, observation.inventory, pods_digest=observation.pods_digest)
    return _with_served_context(observation, replace(request, draft=draft_model(draft)))


def served_request(observation: Observation, newest: PlanRequest | None) -> PlanRequest | None:
    """Returns the same for the last spec that served, unless there is none or it is the newest."""
    served = observation.status.served
    if served is None:
        return None
    try:
        spec = Spec.model_validate(served.spec)
    except ValueError:  # a later version wrote it
        return None
    if newest and (spec, served.model, served.pods_digest) == (newest.spec, newest.model, newest.pods_digest):
        return None
    profile = unpacked(served.profile)
    if profile is None:
        return None
    inventory = observation.served_inventory or observation.inventory
    request = PlanRequest(spec, served.model, profile, inventory, pods_digest=served.pods_digest)
    # Only the spec has been checked against the chart's policy.
    if spec.draft and served.draft and served.draft.model.source == spec.draft.source:
        request = replace(request, draft=draft_model(served.draft))
    request = _with_served_context(observation, request)
    return replace(request, served_seq_len=request.served_seq_len or served.max_seq_len)


def remember(observation: Observation, request: PlanRequest, plan: ReplicaPlan) -> ServedSpec:
    """Returns the record of the newest spec, now that `plan` serves by it."""
    before = observation.status.served
    is_known = before is not None and unpacked(before.profile) == request.profile
    return ServedSpec(
        generation=observation.generation,
        spec=request.spec.to_json(),
        model=request.model,
        profile=before.profile if before and is_known else packed(request.profile),
        draft=inspected_draft(observation, request.model),
        max_seq_len=plan.max_seq_len,
        longest_seq_len=max(plan.max_seq_len, request.longest_seq_len),
        spec_digest=request.spec_digest,
        pods_digest=request.pods_digest,
        pods=observation.pods,
    )


def failed_update(
    observation: Observation, health: HealthByWorker, newest: PlanRequest | None, served: PlanRequest | None
) -> FailedUpdate | None:
    """Returns the failure of the update that the spec asks for, if a worker has not managed to serve it."""
    known = observation.status.failed_update
    if served is None:
        return None
    if newest is None:
        return known
    key = digest([newest.model.to_json(), newest.spec_digest, newest.pods_digest])
    if known and known.digest == key:
        return known
    for plan in observation.current_plans:
        if newest.describes(plan) and not served.describes(plan):
            for shard in plan.shards:
                if cause := _own_failure(observation, health, plan, shard.worker):
                    message = (
                        f"the update failed on {shard.node}, and was rolled back: {cause}; "
                        "to try it again, change the pods, as with an annotation in spec.pods"
                    )
                    return FailedUpdate(digest=key, reason="UpdateFailed", message=message)
    return None


def _own_failure(observation: Observation, health: HealthByWorker, plan: ReplicaPlan, worker: str) -> str | None:
    """Returns why the worker does not serve the plan, if that will not pass and its node is still there."""
    probe = observation.member(worker)
    if probe.contact is Contact.UNREACHABLE:
        return None
    if health[worker].fails(plan):
        return health[worker].cause
    if probe.trouble and probe.contact is not Contact.ANSWERED and probe.seconds > SLOWEST_START_SECONDS:
        return f"its worker cannot start: {probe.trouble.message}"
    return None


def _with_served_context(observation: Observation, request: PlanRequest) -> PlanRequest:
    served = observation.status.served
    longest = 0
    if served and (served.model, served.spec_digest) == (request.model, request.spec_digest):
        longest = served.longest_seq_len
    return replace(request, served_seq_len=served_context(observation.status.plans, request), longest_seq_len=longest)


def tool_formats(spec: Spec, status: Status) -> dict[str, str]:
    """The tool-call format of each source. The model that served keeps its own while another is to replace it."""
    models = [status.served.spec["model"]] if status.served else []
    return {each["source"]: each.get("toolFormat", ToolFormatName.AUTO) for each in [*models, spec.model.to_json()]}
