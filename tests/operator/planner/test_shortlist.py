"""The short list of unused nodes in status."""

from shardwright.api.plan import Exclusion
from shardwright_operator.planner.explain.shortlist import MAX_EXCLUDED, shortlist


def test_a_long_list_keeps_the_rare_reasons_and_counts_the_rest():
    unneeded = [Exclusion(node=f"n{number:03}", reason="not needed") for number in range(500)]
    failed = Exclusion(node="z", reason="it missed 3 health checks")
    *named, rest = short = shortlist([*unneeded, failed])
    assert named == [*unneeded[: MAX_EXCLUDED - 1], failed]
    assert rest.node == f"{501 - MAX_EXCLUDED} more nodes"
    assert shortlist(short) == short
