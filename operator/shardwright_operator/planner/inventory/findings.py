"""The correction of an inventory by what workers have found of their GPUs."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from shardwright.api.status import GpuFinding
from shardwright_operator.planner.inventory.pools import DevicePool, Inventory, gpu_speed

_NOTABLY_LARGER = 1.05


def corrected(inventory: Inventory, findings: Iterable[GpuFinding], headroom_percent: int) -> Inventory:
    """Returns the inventory with a pool for each GPU that has been measured, at the size that it was found to have."""
    by_pool = defaultdict(list)
    for finding in findings:
        by_pool[finding.node, finding.resource].append(finding)
    if not by_pool:
        return inventory
    pools: list[DevicePool] = []
    host_ram_taken = Counter[str]()  # by workers that find no GPU
    for pool in inventory.pools:  # a node's spare memory comes after its GPUs
        if pool.spare and host_ram_taken[pool.node]:
            if (budget := pool.budget - host_ram_taken[pool.node]) > 0:
                pools.append(replace(pool, budget=budget))
        elif of_pool := by_pool.get((pool.node, pool.resource)):
            cards = _cards(pool, of_pool, headroom_percent)
            host_ram_taken[pool.node] += sum(card.budget * card.units for card in cards if card.gpu_missing)
            pools += cards
        else:
            pools.append(pool)
    return Inventory(tuple(pools), inventory.excluded)


def still_holds(finding: GpuFinding, inventory: Inventory, pods_digest: str) -> bool:
    """New pods deserve a new try. But a model that outgrew a wrong label must not be refused by that label again."""
    if finding.pods_digest == pods_digest:
        return True
    pool = inventory.pool(finding.node, finding.resource)
    return pool is not None and finding.found and (pool.is_ambiguous or _is_larger(pool, finding))


def is_short(finding: GpuFinding, promised: int, headroom_percent: int) -> bool:
    """Tells whether a worker found less memory than was promised.

    A driver always takes some of a card. That is what the first half of the headroom is for.
    """
    slack = headroom_percent if finding.found else 0  # in half percent
    return finding.memory_bytes is not None and finding.memory_bytes * 200 < promised * (200 - slack)


def _cards(pool: DevicePool, findings: list[GpuFinding], headroom_percent: int) -> list[DevicePool]:
    if pool.is_ambiguous and any(finding.shared for finding in findings):
        pool = replace(pool, budget=pool.card_bytes // pool.possible_replicas, ceiling=0, possible_replicas=1)
    # Others may have taken some of the cards. Those that our workers hold are surely not among them.
    latest: dict[str, GpuFinding] = {}
    for finding in sorted(findings, key=lambda each: (each.idle_since is not None, -(each.idle_since or 0))):
        latest.setdefault(finding.slot, finding)
    cards = [_card(pool, finding, headroom_percent) for finding in list(latest.values())[: pool.units]]
    if not (unmeasured := pool.units - len(cards)):
        return cards
    # A missing driver or runtime class would be missing for the other cards too.
    is_missing = all(card.gpu_missing for card in cards)
    rest = replace(cards[0], slot=None) if is_missing else pool
    return [*cards, replace(rest, units=unmeasured, max_workers=unmeasured)]


def _card(pool: DevicePool, finding: GpuFinding, headroom_percent: int) -> DevicePool:
    card = replace(pool, slot=finding.slot, units=1, max_workers=1, gpu_missing=not finding.found)
    if is_short(finding, pool.budget, headroom_percent) or _is_larger(pool, finding):
        card = replace(card, budget=min(finding.memory_bytes or 0, max(pool.ceiling, pool.budget)))
    if not finding.found:
        return replace(card, speed=pool.host_speed, shares_host_memory=False)
    if finding.total_bytes and pool.ceiling:
        card = replace(card, speed=gpu_speed(min(finding.total_bytes, pool.ceiling)))
    if finding.shares_host_memory is not None:
        card = replace(card, shares_host_memory=finding.shares_host_memory)
    return card


def _is_larger(pool: DevicePool, finding: GpuFinding) -> bool:
    could_be_shared = pool.is_ambiguous and finding.device_id is None
    usable = min(finding.memory_bytes or 0, pool.ceiling)
    return finding.found and not could_be_shared and usable > pool.budget * _NOTABLY_LARGER
