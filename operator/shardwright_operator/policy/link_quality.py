"""Link quality: delivery ratios between nodes, the precision that each calls for, and which node loses the packets."""

import math
from collections import Counter
from dataclasses import dataclass
from operator import attrgetter
from statistics import fmean

from shardwright.api.plan import ReplicaPlan, Shard
from shardwright.api.spec import Precision, Quantization
from shardwright.api.status import LossyLink
from shardwright.protocol.control import GATEWAY, OTHER_GATEWAY
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.policy.health import is_alive
from shardwright_operator.policy.observation import Contact, Observation

NodePair = tuple[str, str]  # in alphabetical order
ENOUGH_PROBES = 600  # with fewer, chance alone would put a good link below a threshold
HOLD_SECONDS = 10  # for how long a ratio must be clearly better before precision climbs
_WINDOW_PROBES = 2000
_MARGIN_DEVIATIONS = 4  # of a full window: 0.02 at a threshold of 0.95, and 0.036 at 0.80
_RANK = attrgetter("rank")  # of a precision; the lower precision has the higher rank


@dataclass(frozen=True)
class LinkQuality:
    """The measured delivery ratio of each pair of nodes, and the pairs whose activations are sent below Full."""

    ratios: dict[NodePair, float]
    lossy: dict[NodePair, LossyLink]

    def precision(self, a: str, b: str) -> Precision:
        link = self.lossy.get(node_pair(a, b))
        return link.precision if link else Precision.FULL

    def ratios_from(self, node: str, ignoring: set[str]) -> dict[str, float]:
        """Returns the ratios between a node and each of the others."""
        ratios = {}
        for (a, b), ratio in self.ratios.items():
            other = b if a == node else a
            if node in (a, b) and other != node and other not in ignoring:
                ratios[other] = ratio
        return ratios


def node_pair(a: str, b: str) -> NodePair:
    return (a, b) if a <= b else (b, a)


def precision_for(ratio: float, limits: Quantization, with_margin: bool = False) -> Precision:
    """Returns the precision that a ratio calls for. With a margin, it must clear a threshold by more than chance."""

    def clears(threshold: float) -> bool:
        if with_margin:
            threshold += _MARGIN_DEVIATIONS * math.sqrt(threshold * (1 - threshold) / _WINDOW_PROBES)
        return ratio >= min(threshold, 1)

    if clears(limits.int8_below):
        return Precision.FULL
    return Precision.INT8 if clears(limits.int4_below) else Precision.INT4


def delivery_ratios(observation: Observation) -> dict[NodePair, float]:
    """Returns each pair's ratio, over both directions together. A pair with too few probes is absent."""
    sent: Counter[NodePair] = Counter()
    received: Counter[NodePair] = Counter()
    patience = observation.spec.fault_tolerance.patience
    for name, probe in observation.members.items():
        # Workers probe only the gateway in charge, so the others hear nothing.
        if name.startswith(OTHER_GATEWAY) or not (probe.node and probe.report and is_alive(observation, name)):
            continue
        for peer_name, link in probe.report.links.items():
            peer = observation.member(peer_name)
            if not peer.node:
                continue
            pair = node_pair(probe.node, peer.node)
            both_up = all(end.contact is Contact.ANSWERED and end.seconds > 2 * patience for end in (probe, peer))
            if both_up and link.silent_seconds > patience:
                sent[pair] += ENOUGH_PROBES * 1000  # so it is the link between them that is cut
            else:
                sent[pair] += link.sent
                received[pair] += link.received
    return {pair: received[pair] / count for pair, count in sent.items() if count >= ENOUGH_PROBES}


def assess(observation: Observation) -> LinkQuality:
    """Precision falls at once and climbs late, so a ratio that hovers or comes and goes changes little."""
    ratios = delivery_ratios(observation)
    limits = observation.spec.quantization
    nodes = {probe.node for probe in observation.members.values()}
    before = {node_pair(*link.nodes): link for link in observation.status.lossy_links if nodes.issuperset(link.nodes)}

    def precision_before(pair: NodePair) -> Precision:
        return before[pair].precision if pair in before else Precision.FULL

    falling = {}
    for pair, ratio in ratios.items():
        called_for = precision_for(ratio, limits)
        if called_for.rank > precision_before(pair).rank:
            falling[pair] = called_for

    lossy = {pair: link for pair, link in before.items() if pair not in ratios}
    for pair, ratio in ratios.items():
        assured = precision_for(ratio, limits, with_margin=True)
        # The links of one lossy node cross a threshold moments apart. Those that are not clearly above it go together.
        adjacent = [lower for other, lower in falling.items() if lower.rank <= assured.rank and set(other) & set(pair)]
        precision = max([precision_before(pair), *adjacent], key=_RANK)
        good_since = None
        if assured.rank < precision.rank:
            good_since = before[pair].good_since if pair in before else None
            if good_since is None:
                good_since = int(observation.now)
            if observation.now - good_since >= HOLD_SECONDS:
                precision = assured
                good_since = None
        if precision is not Precision.FULL:
            lossy[pair] = LossyLink(nodes=list(pair), precision=precision, good_since=good_since)
    return LinkQuality(ratios, dict(sorted(lossy.items())))


def with_link_precisions(request: PlanRequest, plan: ReplicaPlan, links: LinkQuality) -> ReplicaPlan:
    """Gives what each shard sends the precision that its worst link calls for. A change takes a new epoch.

    The link to the gateway does not count, since only a token goes there.
    """

    def worst_link(shard: Shard, receivers: list[Shard]) -> tuple[str | None, Precision]:
        if not receivers:
            return None, Precision.FULL
        node = max((receiver.node for receiver in receivers), key=lambda node: links.precision(shard.node, node).rank)
        return node, min(links.precision(shard.node, node), request.spec.quantization.minimum, key=_RANK)

    def describe(shard: Shard, node: str, precision: Precision) -> str:
        ratio = links.ratios.get(node_pair(shard.node, node))
        figure = "is not measured" if ratio is None else f"delivers {ratio:.2f}"
        return f"{shard.node} {figure}: link to {node} now {precision}"

    shards, changes = [], []
    for shard in plan.shards:
        receivers = plan.receivers(shard)
        receiver_node, link = worst_link(shard, receivers)
        peer_node, group_link = worst_link(shard, [other for other in receivers if other.layers == shard.layers])
        # The all-reduces within a group are not rounded for a lossy link that leaves the group.
        sums = group_link if peer_node and group_link is not link else None
        shards.append(shard.model_copy(update={"link": link, "sums": sums}))
        if link is not shard.link:
            if receiver_node:
                changes.append(describe(shard, receiver_node, link))
        elif peer_node and group_link is not shard.group_link:
            changes.append(describe(shard, peer_node, group_link))
    if not changes:
        return plan
    plan = plan.with_shards(shards)
    if request.current and plan.epoch == request.current.epoch:
        return plan.model_copy(update={"epoch": plan.epoch + 1, "reason": "; ".join(changes)})
    return plan.model_copy(update={"reason": "; ".join([plan.reason, *changes])})


def lossy_nodes(observation: Observation, links: LinkQuality, plan: ReplicaPlan, known: set[str]) -> dict[str, float]:
    """Returns the nodes behind the plan's lossy links, each with its lowest ratio.

    Of a link's two ends it is the one whose other links are worse. The `known` nodes already explain their links.
    """
    found: dict[str, float] = {}
    gateway_node = observation.member(GATEWAY).node
    for a, b in _links_in_use(plan, gateway_node):
        is_explained = {a, b} & (known | found.keys())
        if a == b or is_explained or node_pair(a, b) not in links.ratios or links.precision(a, b) is Precision.FULL:
            continue
        mean_ratio = {end: fmean(links.ratios_from(end, ignoring={a, b}).values() or [1]) for end in (a, b)}
        worse = min((a, b), key=lambda end: (round(mean_ratio[end], 2), end == gateway_node))
        # This link may only have been lowered together with a worse one.
        found[worse] = min(links.ratios_from(worse, ignoring=known).values())
    return found


def _links_in_use(plan: ReplicaPlan, gateway_node: str | None) -> list[tuple[str, str]]:
    """Returns a pipeline's links by their nodes: from the gateway, between its shards, and back."""
    between = [(shard.node, receiver.node) for shard in plan.shards for receiver in plan.receivers(shard)]
    if not gateway_node:
        return between
    groups = plan.groups
    return [(gateway_node, groups[0][0].node), *between, (groups[-1][0].node, gateway_node)]
