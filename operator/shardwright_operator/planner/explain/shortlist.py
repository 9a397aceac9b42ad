"""The short list of unused nodes for status, which is stored, listed and compared at every reconcile."""

from collections import Counter

from shardwright.api.plan import Exclusion

MAX_EXCLUDED = 32


def shortlist(excluded: list[Exclusion]) -> list[Exclusion]:
    """Keeps the nodes with the rarest reasons, such as a failure, and adds one entry that counts the rest."""
    if len(excluded) <= MAX_EXCLUDED + 1:
        return excluded
    counts = Counter(item.reason for item in excluded)
    kept = sorted(excluded, key=lambda item: (counts[item.reason], item.node))[:MAX_EXCLUDED]
    rest = Exclusion(node=f"{len(excluded) - len(kept)} more nodes", reason="shardwright plan lists them all")
    return [*sorted(kept, key=lambda item: item.node), rest]
