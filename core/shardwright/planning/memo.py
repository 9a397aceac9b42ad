"""Most turns of the loop ask the planner what the last one asked."""

from collections import deque

from shardwright.errors import ShardwrightError
from shardwright.plan import Plan
from shardwright.planning.planner import make_plan
from shardwright.planning.request import Request


class RememberingPlanner:
    def __init__(self) -> None:
        self._answers: deque[tuple[Request, Plan | ShardwrightError]] = deque(maxlen=8)

    def __call__(self, request: Request) -> Plan:
        answer = next((answer for asked, answer in self._answers if asked == request), None)
        if answer is None:
            try:
                answer = make_plan(request)
            except ShardwrightError as error:
                answer = error
            self._answers.appendleft((request, answer))
        if isinstance(answer, ShardwrightError):
            raise answer.with_traceback(None)
        return answer
