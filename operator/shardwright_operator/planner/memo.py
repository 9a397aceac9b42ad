"""Most turns of the loop ask the planner what the last one asked."""

from dataclasses import replace

from shardwright.api.plan import ReplicaPlan
from shardwright.errors import ShardwrightError
from shardwright_operator.planner.planner import make_plan
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.shortlist import shortlist

_KEPT_PER_REPLICA = 8


class NotAskedYetError(Exception):
    """The answer would have to be planned."""


class RememberingPlanner:
    def __init__(self) -> None:
        self._answers: list[tuple[PlanRequest, ReplicaPlan | ShardwrightError]] = []  # the latest to be asked first

    def recall(self, request: PlanRequest) -> ReplicaPlan:
        return self(request, may_plan=False)

    def __call__(self, request: PlanRequest, may_plan: bool = True) -> ReplicaPlan:
        at = next((at for at, (asked, _) in enumerate(self._answers) if asked == request), None)
        answer: ReplicaPlan | ShardwrightError
        if at is not None:
            answer = self._answers.pop(at)[1]
        elif not may_plan:
            raise NotAskedYetError
        else:
            try:
                plan = make_plan(request)
                answer = plan.model_copy(update={"excluded": shortlist(plan.excluded)})
            except ShardwrightError as error:
                answer = error.with_traceback(None)
        self._answers.insert(0, (replace(request), answer))  # a copy, without the tables that planning made
        del self._answers[_KEPT_PER_REPLICA * max(request.spec.replicas, 1) :]
        if isinstance(answer, ShardwrightError):
            raise answer.with_traceback(None)
        return answer
