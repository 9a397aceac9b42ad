"""Delivery ratios between nodes, the precision that each calls for, and which node is to blame."""

import math
from collections import Counter
from dataclasses import dataclass
from statistics import fmean

from shardwright.api.plan import ReplicaPlan, Shard
from shardwright.api.spec import Precision, Quantization
from shardwright.api.status import LossyLink
from shardwright.protocol.control import GATEWAY, OTHER_GATEWAY
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.policy.health import is_alive
from shardwright_operator.policy.observation import Contact, Observation

Pair = tuple[str, str]
ENOUGH_PROBES = 600  # with fewer, chance alone would put a good link below a threshold
HOLD_SECONDS = 10  # for how long a ratio must be clearly better before precision climbs
_WINDOW_PROBES = 2000
_CLEARLY = 4  # standard deviations of a full window: 0.02 at a threshold of 0.95, and 0.036 at 0.80


def pair(a: str, b: str) -> Pair:
    return (a, b) if a <= b else (b, a)


def precision_for(ratio: float, limits: Quantization, clearly: bool = False) -> Precision:
    def clears(threshold: float) -> bool:
        margin = clearly * _CLEARLY * math.sqrt(threshold * (1 - threshold) / _WINDOW_PROBES)
        return ratio >= min(threshold + margin, 1)

    if clears(limits.int8_below):
        return Precision.FULL
    return Precision.INT8 if clears(limits.int4_below) else Precision.INT4


def measure(seen: Observation) -> dict[Pair, float]:
    """Both directions together. A pair with too few probes is absent."""
    sent: Counter[Pair] = Counter()
    received: Counter[Pair] = Counter()
    patience = seen.spec.fault_tolerance.patience
    for name, probe in seen.members.items():
        # Workers probe only the gateway in charge, so the others hear nothing.
        if name.startswith(OTHER_GATEWAY) or not (probe.node and probe.report and is_alive(seen, name)):
            continue
        for other, link in probe.report.links.items():
            peer = seen.member(other)
            if not peer.node:
                continue
            ends = pair(probe.node, peer.node)
            both_well = all(end.contact is Contact.ANSWERED and end.seconds > 2 * patience for end in (probe, peer))
            if both_well and link.silent_seconds > patience:
                sent[ends] += ENOUGH_PROBES * 1000  # both are up, so it is the link between them that is cut
            else:
                sent[ends] += link.sent
                received[ends] += link.received
    return {ends: received[ends] / count for ends, count in sent.items() if count >= ENOUGH_PROBES}


@dataclass(frozen=True)
class LinkQuality:
    ratios: dict[Pair, float]
    lossy: dict[Pair, LossyLink]

    def precision(self, a: str, b: str) -> Precision:
        link = self.lossy.get(pair(a, b))
        return link.precision if link else Precision.FULL

    def around(self, node: str, ignoring: set[str]) -> dict[str, float]:
        """The ratios from a node to the others."""
        others = {ends[ends[0] == node]: ratio for ends, ratio in self.ratios.items() if node in ends}
        return {other: ratio for other, ratio in others.items() if other != node and other not in ignoring}


def assess(seen: Observation) -> LinkQuality:
    """Precision falls at once and climbs late, so a ratio that hovers or comes and goes changes little."""
    ratios, limits = measure(seen), seen.spec.quantization
    present = {probe.node for probe in seen.members.values()}
    before = {pair(*link.nodes): link for link in seen.status.lossy_links if present.issuperset(link.nodes)}
    lossy = {ends: link for ends, link in before.items() if ends not in ratios}
    falls = {ends: precision_for(ratio, limits) for ends, ratio in ratios.items()}
    falls = {ends: to for ends, to in falls.items() if to.rank > (before[ends].precision.rank if ends in before else 0)}
    for ends, ratio in ratios.items():
        link = before.get(ends) or LossyLink(nodes=list(ends), precision=Precision.FULL)
        better, since = precision_for(ratio, limits, clearly=True), None
        # The links of one lossy node cross a threshold moments apart. Those that are not clearly above it go together.
        along = [to for others, to in falls.items() if to.rank <= better.rank and set(others) & set(ends)]
        precision = max([link.precision, *along], key=lambda precision: precision.rank)
        if better.rank < precision.rank:
            since = int(seen.now) if link.good_since is None else link.good_since
            if seen.now - since >= HOLD_SECONDS:
                precision, since = better, None
        if precision is not Precision.FULL:
            lossy[ends] = LossyLink(nodes=list(ends), precision=precision, good_since=since)
    return LinkQuality(ratios, dict(sorted(lossy.items())))


def hops(seen: Observation, plan: ReplicaPlan) -> list[tuple[str, str]]:
    """The links that a pipeline uses, by their nodes: from the gateway, between its shards, and back."""
    gateway, groups = seen.member(GATEWAY).node, plan.groups
    between = [(shard.node, other.node) for shard in plan.shards for other in plan.receivers(shard)]
    return [(gateway, groups[0][0].node), *between, (groups[-1][0].node, gateway)] if gateway else between


def with_links(request: PlanRequest, plan: ReplicaPlan, links: LinkQuality) -> ReplicaPlan:
    """Give what each shard sends the precision that its worst link calls for. To the gateway goes only a token."""

    def worst(shard: Shard, receivers: list[Shard]) -> tuple[str | None, Precision]:
        to = max((s.node for s in receivers), key=lambda node: links.precision(shard.node, node).rank, default=None)
        called_for = links.precision(shard.node, to) if to else Precision.FULL
        return to, min(called_for, request.spec.quantization.minimum, key=lambda precision: precision.rank)

    shards, changes = [], []
    for shard in plan.shards:
        receivers = plan.receivers(shard)
        to, link = worst(shard, receivers)
        peer, sums = worst(shard, [other for other in receivers if other.layers == shard.layers])
        shards.append(shard.model_copy(update={"link": link, "sums": sums if peer and sums is not link else None}))
        other, precision, was = (to, link, shard.link) if link is not shard.link else (peer, sums, shard.group_link)
        if other and precision is not was:
            ratio = links.ratios.get(pair(shard.node, other))
            figure = "is not measured" if ratio is None else f"delivers {ratio:.2f}"
            changes.append(f"{shard.node} {figure}: link to {other} now {precision}")
    if not changes:
        return plan
    is_new = request.current is None or plan.epoch != request.current.epoch
    update = {"epoch": plan.epoch + (not is_new), "reason": "; ".join([plan.reason] * is_new + changes)}
    return plan.with_shards(shards).model_copy(update=update)


def blame(seen: Observation, links: LinkQuality, plan: ReplicaPlan, known: set[str]) -> dict[str, float]:
    """For each bad link in use that `known` does not explain, the end with worse links, and its lowest ratio."""
    blamed: dict[str, float] = {}
    gateway = seen.member(GATEWAY).node
    for a, b in hops(seen, plan):
        if a == b or {a, b} & (known | blamed.keys()) or pair(a, b) not in links.ratios:
            continue
        if links.precision(a, b) is not Precision.FULL:
            scores = {end: fmean(links.around(end, {a, b}).values() or [1]) for end in (a, b)}
            worse = min((a, b), key=lambda end: (round(scores[end], 2), end == gateway))
            blamed[worse] = min(links.around(worse, known).values())  # this link may only have gone with another
    return blamed
