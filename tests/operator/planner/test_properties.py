"""Random models on random inventories, against a brute force that shares no code with the planner."""

import random
from itertools import combinations, pairwise, permutations

import pytest

from shardwright.api.status import DeviceSpeed, Measurements, RoundTrip
from shardwright.errors import NoFitError
from shardwright.quantity import MIB
from shardwright_operator.planner.planner import make_plan
from tests.support.manifests import gpu_node, node
from tests.support.planning import make_spec, profile, request

OVERHEAD = 50 * MIB
CACHE = 16 * MIB
HANDOVER = 0.0002
GPU = "nvidia.com/gpu"
DIVISORS = {"Full": 1, "Int8": 2, "Int4": 4}


class Case:
    """One random model and inventory, with its own account of what fits and how fast it is."""

    def __init__(self, seed, most_nodes=6, most_layers=7, uniform=False):
        rng = random.Random(seed)
        self.layers = [rng.randint(100, 600) * MIB for _ in range(rng.randint(1, most_layers))]
        self.layers = self.layers[:1] * len(self.layers) if uniform else self.layers
        self.embedding, self.head = (rng.choice([0, 200, 700]) * MIB for _ in "ab")
        names = [f"n{index:02}" for index in range(rng.randint(1, most_nodes))]
        share = (sum(self.layers) + self.embedding + self.head) / len(names) * rng.choice([0.7, 1.5, 2.5])
        self.budgets = {name: int(share * rng.uniform(0.4, 1.6) / MIB + 260) for name in names}
        self.speeds = {name: int(rng.uniform(5e9, 500e9)) for name in names}
        self.trips = {pair: rng.choice([100, 1000, 30_000]) for pair in combinations(names, 2)}
        self.allowed = list(DIVISORS)[: rng.randint(1, 3)]
        self.count = rng.choice([None, None, rng.randint(1, min(len(names), len(self.layers)))])
        self.gpus = {name for name in names if seed % 3 == 1 or (seed % 3 == 2 and rng.random() < 0.5)}
        # No node has room for a second pod, so shards cannot double up.
        self.nodes = [
            gpu_node(name, mib, offers={GPU: "1", "pods": "1"})
            if name in self.gpus
            else node(name, f"{mib}Mi", offers={"pods": "1"})
            for name, mib in self.budgets.items()
        ]

    def plan(self, strategy="Fastest", nodes=None):
        measured = Measurements(
            speeds=[
                DeviceSpeed(node=n, resource=GPU if n in self.gpus else "memory", bytes_per_second=s)
                for n, s in self.speeds.items()
            ],
            round_trips=[RoundTrip(nodes=list(pair), microseconds=trip) for pair, trip in self.trips.items()],
        )
        count = {"shardCount": self.count} if self.count else {}
        spec = make_spec(strategy=strategy, minimum=self.allowed[-1], headroomPercent=10, cacheTokens=4096, **count)
        model = profile(self.layers, self.embedding, self.head, CACHE // 4096)
        try:
            return make_plan(request(model, nodes or self.nodes, spec, OVERHEAD, measurements=measured))
        except NoFitError:
            return None

    def read(self, start, end, precision):
        return (sum(self.layers[start:end]) + self.head * (end == len(self.layers))) // DIVISORS[precision]

    def memory(self, node, start, end, precision):
        embedding = self.embedding * (start == 0 and node not in self.gpus) // DIVISORS[precision]
        return self.read(start, end, precision) + embedding + CACHE * (end - start) + OVERHEAD

    def fits(self, node, start, end, precision):
        return self.memory(node, start, end, precision) <= self.budgets[node] * MIB * 9 // 10

    @property
    def gpus_lead(self):
        """Whether the GPUs hold a quarter of the model, so that CPUs get only what they must."""
        offered = sum(max(self.budgets[node] * MIB * 9 // 10 - OVERHEAD, 0) for node in self.gpus)
        return offered >= (self.read(0, len(self.layers), self.allowed[-1]) + CACHE * len(self.layers)) / 4

    def score(self, shards):
        """The layers on CPUs and the precision that is lost, then the seconds for a token."""
        lowered = [[end - start for _, start, end, at in shards if at == p] for p in ("Int4", "Int8")]
        seconds = sum(self.read(start, end, at) / self.speeds[node] for node, start, end, at in shards)
        seconds += sum(HANDOVER + self.trips[tuple(sorted((a[0], b[0])))] / 2e6 for a, b in pairwise(shards))
        on_cpus = sum(end - start for node, start, end, _ in shards if node not in self.gpus)
        if on_cpus and self.gpus_lead:
            return [on_cpus, *map(sum, lowered)], seconds
        return [0, *(figure for widths in lowered for figure in (len(widths), sum(widths)))], seconds

    def workload_seconds(self, shards):
        """The seconds for an output token and ten of a prompt, with eight requests a quarter of the time."""
        decode = self.score(shards)[1]
        batches = len(shards)
        prefills, steps = [], []
        for name, start, end, at in shards:
            speed, cache = self.speeds[name], CACHE * (end - start)
            arithmetic = speed * (80 if name in self.gpus else 10)
            products = sum(self.layers[start:end]) / arithmetic
            prefills.append(products + 3 * cache / arithmetic)
            steps.append((self.read(start, end, at) + cache / batches) / speed + (8 / batches - 1) * products)
        first_step = (512 if self.gpus else 128) / 4096
        prefill = first_step * sum(prefills) + (1 - first_step) * max(prefills)
        hops = decode - sum(self.read(start, end, at) / self.speeds[name] for name, start, end, at in shards)
        return 0.75 * decode + 10 * prefill + 0.25 * max(sum(steps) + hops, batches * max(steps))

    def brute_force(self):
        total = len(self.layers)
        scores = []
        best = {
            (node, *span): next((p for p in self.allowed if self.fits(node, *span, p)), None)
            for node in self.budgets
            for span in combinations(range(total + 1), 2)
        }
        for count in [self.count] if self.count else range(1, len(self.budgets) + 1):
            for cuts in combinations(range(1, total), count - 1):
                spans = list(pairwise((0, *cuts, total)))
                for order in permutations(self.budgets, count):
                    shards = [(node, *span, best[node, *span]) for node, span in zip(order, spans, strict=True)]
                    if all(shard[3] for shard in shards):
                        scores.append((*self.score(shards), max(self.budgets[node] for node in order), shards))
        return min(scores, default=None)

    def check(self, plan):
        assert [layer for shard in plan.shards for layer in shard.layers] == list(range(len(self.layers)))
        assert self.count in (None, len(plan.shards))
        for shard in plan.without_kv_stores().shards:
            assert shard.memory_bytes == self.memory(shard.node, shard.layer_start, shard.layer_end, shard.weights)
            fitting = [p for p in self.allowed if self.fits(shard.node, shard.layer_start, shard.layer_end, p)]
            assert fitting[:1] == [shard.weights]
        assert sorted(item.node for item in [*plan.shards, *plan.excluded]) == list(self.budgets)


def test_against_brute_force():
    outcomes = set()
    for seed in range(300):
        case = Case(seed)
        best = case.brute_force()
        for strategy in ("Pack", "Proportional", "Fastest"):
            plan = case.plan(strategy)
            assert (plan is None) == (best is None), (seed, strategy)
            if plan:
                case.check(plan)
                shards = [(s.node, s.layer_start, s.layer_end, s.weights) for s in plan.shards]
                lost, seconds = case.score(shards)
                assert lost == best[0], (seed, strategy)
        if plan:
            leaves_largest_free = max(shard.budget_bytes for shard in plan.shards) < best[2] * MIB
            allowance = 1.15 if leaves_largest_free else 1
            # A token may take longer than it has to only if prefill and throughput more than make up for that.
            is_made_up_for = case.workload_seconds(shards) <= allowance * 0.96 * case.workload_seconds(best[3])
            assert seconds <= allowance * 1.02 * best[1] or is_made_up_for, seed
        outcomes.add(plan and (plan.precision, len(plan.shards) > 3))
    assert {None, ("Full", True), ("Int8", True), ("Int4", False)} <= outcomes  # the cases are varied enough


def test_even_finds_a_plan_whenever_its_ranges_can_be_placed():
    for seed in range(150):
        case = Case(seed)
        total = len(case.layers)
        possible = False
        for count in [case.count] if case.count else range(1, min(total, len(case.budgets)) + 1):
            widths = [total // count + (index < total % count) for index in range(count)]
            spans = [(sum(widths[:index]), sum(widths[: index + 1])) for index in range(count)]
            for order in permutations(case.budgets, count):
                possible |= all(case.fits(n, *span, case.allowed[-1]) for n, span in zip(order, spans, strict=True))
        assert (case.plan("Even") is not None) == possible, seed


def test_on_large_inventories_equal_layers_are_placed_whenever_counting_shows_they_can_be():
    for seed in range(80):
        case = Case(seed, most_nodes=24, most_layers=40, uniform=True)
        case.count = None
        total = len(case.layers)
        precision = case.allowed[-1]

        def holds(node, spans, case=case, precision=precision):
            return max((end - start for start, end in spans if case.fits(node, start, end, precision)), default=0)

        first = {node: holds(node, [(0, end) for end in range(1, total)]) for node in case.budgets}
        last = {node: holds(node, [(start, total) for start in range(1, total)]) for node in case.budgets}
        middle = {node: holds(node, [(1, end) for end in range(2, total)]) for node in case.budgets}
        possible = any(case.fits(node, 0, total, precision) for node in case.budgets) or any(
            first[a] and last[b] and first[a] + last[b] + sum(middle.values()) - middle[a] - middle[b] >= total
            for a, b in permutations(case.budgets, 2)
        )
        assert (case.plan() is not None) == possible, seed


@pytest.mark.parametrize("strategy", ["Fastest", "Pack", "Even", "Proportional"])
def test_plans_are_valid_and_do_not_depend_on_the_order_of_nodes(strategy):
    for seed in range(40):
        case = Case(seed, most_nodes=20, most_layers=30)
        plan = case.plan(strategy)
        assert case.plan(strategy, random.Random(seed).sample(case.nodes, len(case.nodes))) == plan, seed
        if plan:
            case.check(plan)
