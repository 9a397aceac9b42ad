"""A small imaginary cluster around the real decision function."""

import random
from dataclasses import dataclass, field, replace
from functools import lru_cache

from shardwright.api.caches import WeightRange
from shardwright.api.spec import Spec
from shardwright.api.status import Status
from shardwright.protocol.control import GATEWAY, GatewayReport, LinkReport, Problem, WorkerReport
from shardwright.quantity import GIB
from shardwright_operator.planner.cost.memory import Footprints
from shardwright_operator.planner.memo import MemoizedPlanner
from shardwright_operator.policy.decide import decide
from shardwright_operator.policy.gpus import held_back
from shardwright_operator.policy.observation import Contact, Observation, ProbeResult
from tests.operator.policy.downloads import Hub, ranges_in
from tests.support.manifests import gpu_node, node
from tests.support.planning import MODEL, inventory, make_spec, profile

START_SECONDS = 2
LOAD_SECONDS = 2
NOT_READY_SECONDS = 50  # until Kubernetes notices that a node is down
WINDOW = 20  # the seconds over which packet loss is measured
HOME = "gateway-node"
HUB_IS_DOWN = Problem(reason="ModelUnavailable", message="the hub answers 503")
NO_SUCH_MODEL = Problem(reason="ModelUnavailable", message="there is no such revision")


@dataclass
class Machine:
    """A node, with the faults that it has now."""

    gib: int
    gpu: bool = True
    taken: float = 0  # GiB of its GPU that something unknown to Kubernetes holds
    driver: bool = True  # whether a worker finds its GPU
    host: str = "600Mi"  # enough for its GPU's worker, and too little for a shard beside that
    cards: tuple = ()  # the GiB of each unit's card, if they are unlike. The labels then give one card of `gib`
    shares_one_card: bool = False  # all of those units are the first card
    broken_card: int | None = None  # which crashes its worker
    speed: object = None  # a function that gives what its worker reports
    down_since: float | None = None
    cordoned: bool = False
    crashing: bool = False
    loss: float = 0
    losses: list = field(default_factory=list)  # the recent past
    cache: set = field(default_factory=set)
    cache_problem: str | None = None  # with one, a worker has only what it loads
    late_seconds: int = 0  # by which its workers start later than others


@dataclass
class Process:
    """A worker's process."""

    node: str
    born: float
    image: str
    frozen_since: float | None = None
    loaded_at: dict = field(default_factory=dict)  # by epoch
    crashes: int = 0
    cache: set = field(default_factory=set)  # if its node's does not last
    fetched: list = field(default_factory=list)
    failed_loads: int = 0
    is_fetch_stuck: bool = False
    failed_to_cache: bool = False  # what it loaded

    def again(self, now, crashes=0):
        return Process(self.node, now, self.image, crashes=crashes)


@lru_cache
def even_profile(layers, kv_heads=1):
    return profile([GIB] * layers, cache_per_token=GIB // 65536, kv_heads=kv_heads)


_footprints = {}  # by the id of the profile, which they keep alive


def with_shared_footprints(request):
    """An operator works out a model's tables anew in each reconcile, which here would take a sixth of the time."""
    if id(request.profile) not in _footprints:
        _footprints[id(request.profile)] = Footprints(request.profile, request.overhead)
    return replace(request, footprints=_footprints[id(request.profile)])


class World:
    """Machines, workers and a gateway that do what each decision says. A tick is one reconcile."""

    def __init__(self, machines, layers=12, seed=0, **spec):
        self.machines = machines
        self.spec_fields = {"minimum": "Int4", **spec}
        self.profile = even_profile(layers)
        self.now = 1000.0
        self.status = Status()
        self.events = []
        self.processes = {}  # by worker
        self.card_of = {}  # by worker: the unit of its node that its pod was given
        self.serving = None  # the newest epoch that takes requests
        self.image = "first"
        self.operator_cut_since = None
        self.load_seconds = LOAD_SECONDS
        self.report_delay = 0  # by which workers' reports lag the gateway's
        self.revision = MODEL.revision
        self.requests = False  # whether the gateway has any
        self.busy_at = self.now
        self.connected = []  # the epochs that the gateway has links to
        self.open = []  # the plans that take new requests
        self.answering = set()  # epochs on which an answer goes on
        self.other_gateways = {}  # probe results, by name
        self.fatal = set()  # revisions that crash any worker which loads them
        self.unread = set()  # revisions that the gateway cannot read
        self.unlinked = set()  # epochs that the gateway cannot connect to
        self.other_pods = []
        self.hub = Hub()
        self.orders = {}  # by worker
        self.cache_lasts = True
        self.mistyped = set()  # revisions that do not exist
        self.missing_images = set()
        self.fatal_images = set()  # whose workers crash when they are given a shard
        self.is_refused = False  # whether the platform refuses the newest spec
        self.upgrade_waits_for = None
        self.gateway_closed = None
        self.draft = None  # what the gateway has found of the draft model
        self.turn_advances = False
        self.random = random.Random(seed)
        self.restart_operator()

    def restart_operator(self):
        self.status = Status.read(self.status.to_json())
        self._planner = MemoizedPlanner()
        self._since = {}  # by member: whether it answers, and since when
        self._reports = {}
        self._inventories = {}
        self._watching_since = self.now

    def spec_and_inventory(self, without=(), spec=None):
        states = [
            (name, m.gib, m.gpu, m.host, m.cordoned, self.now - (m.down_since or self.now) < NOT_READY_SECONDS)
            for name, m in self.machines.items()
            if name not in without
        ]
        key = repr((states, self.other_pods, spec or (self.spec_fields, self.revision)))
        if key not in self._inventories:
            if spec is None:
                spec = make_spec(**self.spec_fields)
                spec = spec.model_copy(update={"model": spec.model.model_copy(update={"revision": self.revision})})
            nodes = [
                gpu_node(name, gib * 1024, memory=host, ready=ready, unschedulable=cordoned, **self._unlike(name))
                if gpu
                else node(name, f"{gib}Gi", ready=ready, unschedulable=cordoned)
                for name, gib, gpu, host, cordoned, ready in states
            ]
            self._inventories[key] = spec, inventory(nodes, spec, self.other_pods)
        return self._inventories[key]

    def _unlike(self, name):
        cards = self.machines[name].cards
        labels = {"nvidia.com/gpu.sharing-strategy": "none"}
        return {"labels": labels, "offers": {"nvidia.com/gpu": str(len(cards))}} if cards else {}

    def _give_out_cards(self):
        """As a device plugin, which knows nothing of the plan: each new pod gets the first card that is free."""
        self.card_of = {worker: card for worker, card in self.card_of.items() if worker in self.processes}
        for worker, process in self.processes.items():
            cards = self.machines[process.node].cards
            if cards and worker not in self.card_of and not self._is_preparing(worker):
                held = [card for other, card in self.card_of.items() if self.processes[other].node == process.node]
                self.card_of[worker] = next(card for card in range(len(cards)) if card not in held)

    def _is_preparing(self, worker):
        return any(each.worker == worker for each in self.status.preparing or [])

    def _is_crashing(self, worker):
        machine = self.machines[self.processes[worker].node]
        return machine.crashing or (worker in self.card_of and self.card_of[worker] == machine.broken_card)

    def is_up(self, worker):
        process = self.processes.get(worker)
        machine = process and self.machines[process.node]
        return bool(
            process
            and not (machine.down_since or self._is_crashing(worker) or process.frozen_since)
            and process.image not in self.missing_images
            and self.now >= process.born + START_SECONDS + machine.late_seconds
        )

    def holds(self, plan):
        return all(
            self.is_up(shard.worker)
            and self.processes[shard.worker].loaded_at.get(plan.epoch, self.now + 1) <= self.now
            for shard in plan.shards
        )

    def kill(self, worker):
        process = self.processes[worker]
        self.processes[worker] = process.again(self.now, process.crashes + 1)

    def run(self, seconds, step=1):
        for _ in range(seconds // step):
            self.tick(step)

    def tick(self, seconds=1):
        self.now += seconds
        self._advance(seconds)
        decision = decide(self._observe(), lambda request: self._planner(with_shared_footprints(request)))
        self.status, self.orders, self.turn_advances = decision.status, decision.fetch, decision.turn_advances
        self.events += [f"{event.reason}: {event.message}" for event in decision.events]
        unplanned = [*self.status.idle_workers, *(self.status.preparing or [])]
        pods = {each.worker: (each.node, getattr(each, "pods_digest", self.image)) for each in unplanned}
        pods |= {s.worker: (s.node, plan.pods_digest) for plan in self.status.plans for s in plan.shards}
        buildable = {self.image, self.status.served and self.status.served.pods_digest}
        assert all(worker in self.processes or image in buildable for worker, (_, image) in pods.items())
        self.processes = {
            worker: self.processes[worker]
            if worker in self.processes and worker not in decision.restart
            else Process(node, self.now, image)
            for worker, (node, image) in pods.items()
        }
        self._since = {name: since for name, since in self._since.items() if name in [GATEWAY, *self.processes]}
        self._reports = {name: report for name, report in self._reports.items() if name in self._since}
        self._give_out_cards()

    def _observe(self):
        spec, nodes = self.spec_and_inventory()
        members = {name: self.probe_result(name) for name in [GATEWAY, *self.processes]} | self.other_gateways
        more = {"upgrade_waits_for": self.upgrade_waits_for, "cache_lasts": self.cache_lasts}
        image = self.image
        if served := self.status.served:
            served_spec = Spec.model_validate(served.spec)
            if self.is_refused:
                spec, nodes = self.spec_and_inventory(spec=served_spec)
                image = served.pods_digest
                more["refusal"] = Problem(reason="NotAllowed", message="that is not allowed")
            elif served_spec.placement != spec.placement:
                more["served_inventory"] = self.spec_and_inventory(spec=served_spec)[1]
        return Observation(spec, 1, self.status, nodes, members, self.now, image, **more)

    def _cache_of(self, process):
        machine = self.machines[process.node]
        return machine.cache if self.cache_lasts and not machine.cache_problem else process.cache

    def _fetch(self, worker, wanted):
        process = self.processes[worker]
        peers = [self._cache_of(other) for name, other in self.processes.items() if self.is_up(name)]
        return self.hub.fill(process.node, self._cache_of(process), peers, wanted)

    def _fetch_shard(self, worker, plan):
        has_mtp = plan.mtp and worker == plan.drafting_shard.worker
        wanted = [WeightRange.of(plan, plan.shard(worker)), *([WeightRange.of_mtp(plan)] if has_mtp else [])]
        return all(self._fetch(worker, each) for each in wanted)

    def _load(self, worker, process):
        plans = [plan for plan in self.status.plans if plan.shard(worker)]
        if worker in held_back(self.status):
            plans = [plan for plan in plans if process.loaded_at.get(plan.epoch, self.now + 1) <= self.now]
        process.loaded_at = {
            plan.epoch: process.loaded_at.get(plan.epoch, self.now + self.load_seconds)
            for plan in plans
            if plan.epoch in process.loaded_at or self._fetch_shard(worker, plan)
        }
        process.failed_to_cache = bool(process.cache)
        is_stuck = self.hub.is_down and len(process.loaded_at) < len(plans)
        process.failed_loads = process.failed_loads + 1 if is_stuck else 0
        if process.loaded_at:
            process.crashes = 0

    def _carry_out_orders(self, worker, process):
        process.fetched, process.is_fetch_stuck = [], False
        for order in self.orders.get(worker, []):
            if not (self.machines[process.node].cache_problem or self._fetch(worker, order.range)):
                if order.optional and self.hub.is_down:  # it is given up, and counts as carried out
                    process.fetched.append(order.range)
                    continue
                process.is_fetch_stuck = self.hub.is_down
                return
            process.fetched.append(order.range)

    def _advance(self, seconds):
        self.hub.pass_time(seconds)
        for machine in self.machines.values():
            machine.losses = (machine.losses + [machine.loss] * seconds)[-WINDOW:]
        for worker, process in self.processes.items():
            machine = self.machines[process.node]
            given = {plan.model.revision for plan in self.status.plans if plan.shard(worker)}
            crashing = self._is_crashing(worker) or bool(
                given & self.fatal or (given and process.image in self.fatal_images)
            )
            if machine.down_since or crashing:
                crashes = process.crashes + 1 if crashing else process.crashes
                self.processes[worker] = process.again(self.now, crashes)
            elif self.is_up(worker):
                self._load(worker, process)
        for worker, process in self.processes.items():
            if self.is_up(worker):
                self._carry_out_orders(worker, process)
        # As a gateway: links to each replica's newest plan of each model, and new requests for the newest of those.
        held = [plan for plan in self.status.plans if self.holds(plan) and plan.epoch not in self.unlinked]
        self.connected = [plan.epoch for plan in {(p.replica, p.model): p for p in held}.values()]
        self.open = [plan for plan in {p.replica: p for p in held}.values() if plan.draining_since is None]
        self.serving = max((plan.epoch for plan in self.open), default=None)
        if self.requests or not self.open:
            self.busy_at = self.now

    def _links(self, name, place):
        found = {}
        for other, there in [(GATEWAY, HOME), *((w, p.node) for w, p in self.processes.items() if self.is_up(w))]:
            if other != name:
                kept = 1.0
                for end in {place, there} - {HOME} if place != there else ():
                    kept *= 1 - sum(self.machines[end].losses) / WINDOW
                ratio = kept + self.random.gauss(0, (kept * (1 - kept) / 1000) ** 0.5)
                found[other] = LinkReport(sent=1000, received=min(round(ratio * 1000), 1000), silent_seconds=0.1)
        return found

    def _worker_report(self, name, process):
        machine = self.machines[process.node]
        on_gpu = machine.gpu and machine.driver and not self._is_preparing(name)
        left = max([0, *(when - self.now for when in process.loaded_at.values())])
        card = 0 if machine.shares_one_card else self.card_of.get(name, 0)
        gib = machine.cards[card] if machine.cards else machine.gib
        return WorkerReport(
            ready=[epoch for epoch, when in process.loaded_at.items() if when + self.report_delay <= self.now],
            loaded_bytes=int(self.load_seconds - left) * GIB if left else 0,
            total_bytes=self.load_seconds * GIB if left else 0,
            device="GPU" if on_gpu else "CPU",
            on_gpu=on_gpu,
            gpu_bytes=max(int((gib - machine.taken) * GIB), 0) if on_gpu else None,
            gpu_total_bytes=gib * GIB if on_gpu else None,
            gpu_id=f"0000:0{card}:00.0" if on_gpu else None,
            bytes_per_second=machine.speed and int(machine.speed()),
            links=self._links(name, process.node),
            problem=HUB_IS_DOWN if process.failed_loads else None,
            failed_loads=process.failed_loads,
            cached=[] if machine.cache_problem else ranges_in(self._cache_of(process)),
            cache_problem=machine.cache_problem if self.orders.get(name) or process.failed_to_cache else None,
            fetched=process.fetched,
            fetch_problem=HUB_IS_DOWN if process.is_fetch_stuck else None,
        )

    def probe_result(self, name):
        process = self.processes.get(name)
        place = process.node if process else HOME
        silent_since = self.operator_cut_since or (process and self.machines[place].down_since)
        contact = Contact.ANSWERED
        crashes = process.crashes if process else 0
        trouble = Problem(reason="Crashing", message="exit code 132") if crashes else None
        if process and process.image in self.missing_images:
            contact, silent_since = Contact.ABSENT, None
            trouble = Problem(reason="ImagePullBackOff", message=f"cannot pull {process.image}")
        elif silent_since:
            contact = Contact.UNREACHABLE
        elif process and process.frozen_since:
            contact = Contact.MUTE
            silent_since = process.frozen_since
        elif process and not self.is_up(name):
            contact = Contact.REFUSED
            self._reports[name] = None
        elif process:
            self._reports[name] = self._worker_report(name, process)
        else:
            revision = self.status.served.model.revision if self.is_refused and self.status.served else self.revision
            self._reports[name] = GatewayReport(
                model=MODEL.model_copy(update={"revision": revision}),
                profile=None if revision in self.unread | self.mistyped else self.profile,
                problem=NO_SUCH_MODEL if revision in self.mistyped else None,
                closed=self.gateway_closed,
                draft=self.draft,
                serving=self.serving,
                connected=self.connected,
                in_use=[*(plan.epoch for plan in self.open), *self.answering.intersection(self.connected)],
                draining=[plan.epoch for plan in self.status.plans if plan.draining_since],
                has_requests=self.requests,
                idle_seconds=self.now - self.busy_at,
                links=self._links(name, place),
            )
        answers = contact is Contact.ANSWERED
        if self._since.get(name, (None,))[0] != answers:
            self._since[name] = (answers, self.now)
        return ProbeResult(
            contact=contact,
            node=place,
            misses=int(self.now - max(silent_since, self._watching_since)) if silent_since else 0,
            seconds=self.now - self._since[name][1],
            report=self._reports.get(name),
            crashes=crashes,
            trouble=trouble,
        )

    @property
    def nodes_in_use(self):
        return sorted(shard.node for shard in self.status.plan.shards)

    def worker_on(self, name):
        return next(shard.worker for shard in self.status.plan.shards if shard.node == name)


def serving_world(gib=(8, 8, 8), **spec):
    world = World({name: Machine(size) for name, size in zip("abcd", gib, strict=False)}, **{"shardCount": 3, **spec})
    world.run(30)
    assert world.status.holds("Ready")
    return world
