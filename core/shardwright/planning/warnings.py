"""What a user should hear of a plan before running it."""

from shardwright.plan import Plan
from shardwright.planning.request import Request


def warnings_about(request: Request, plan: Plan) -> list[str]:
    """`plan` has one pipeline."""
    return []
