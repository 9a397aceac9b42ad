"""The planner's input, with the limits and sizes that follow from it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

from shardwright.api.caches import EarlierLayout, NodeCache, model_digest
from shardwright.api.capacity import CPU_STEP_TOKENS, RECURRENT_DRAFT_TOKENS, ShardCapacity
from shardwright.api.plan import ModelRef, ReplicaPlan, Shard
from shardwright.api.slices import Slice
from shardwright.api.spec import CachePrecision, ExpertPlacement, Mode, Precision, Spec
from shardwright.api.status import Measurements
from shardwright.errors import SpecError
from shardwright.model.profile import ModelProfile
from shardwright.records import digest
from shardwright_operator.planner.cost.limits import MemoryLimits
from shardwright_operator.planner.cost.memory import Footprint, Footprints, gpu_host_bytes
from shardwright_operator.planner.cost.speculation import DraftModel, Speculation
from shardwright_operator.planner.cost.step_size import gpu_step_sizes
from shardwright_operator.planner.cost.workload import Workload
from shardwright_operator.planner.inventory.cached_layers import CachedLayers
from shardwright_operator.planner.inventory.devices import PlannedDevice, after_headroom
from shardwright_operator.planner.inventory.pools import DevicePool, Inventory
from shardwright_operator.planner.search import PlannedShard
from shardwright_operator.planner.tensor_parallel.shares import ShareCounts
from shardwright_operator.planner.terms import CpuUse, Terms, best_terms

_MOST_SPARE_CACHE_TOKENS = 2**19  # a step's mask has a column for each, and takes 1 GiB of host RAM at this size
# RAM is shared with other pods, so a CPU's KV cache and its checkpoints each take only a little of it.
_CPU_SHARE_OF_SPARE = 0.25
_NO_SPECULATION = Speculation()
# These properties do not depend on the terms, and take long for many nodes.
_SAME_IN_TRIALS = ("offered", "gpu_host_bytes", "spec_digest", "cached", "best_terms", "workload")


@dataclass(frozen=True)
class PlanRequest:
    """Everything that one replica's plan is made from. Equal requests give equal plans."""

    spec: Spec
    model: ModelRef
    profile: ModelProfile
    inventory: Inventory
    measurements: Measurements = field(default_factory=Measurements)
    current: ReplicaPlan | None = None
    settled: bool = True  # if not, the current plan is still rolling out, and is replaced only if it has to be
    is_down: bool = False  # no plan of the replica serves, so requests wait for every byte that is fetched
    is_forced: bool = False  # set by the planner: a fault ends the current plan, so fetching little comes before speed
    caches: tuple[NodeCache, ...] = ()  # with the layers that workers have loaded
    earlier_layouts: tuple[EarlierLayout, ...] = ()
    pods_digest: str = ""
    overhead: int | None = None  # bytes to count for each shard, in place of what a real worker takes
    step_tokens: int | None = None  # if None, each device is counted for the smallest step that suits it
    served_seq_len: int | None = None  # the context that clients have been told of
    longest_seq_len: int = 0  # that it served before a loss, and so may grow back to
    draft: DraftModel | None = None  # the one that the spec names, unless it cannot be read
    trial_terms: Terms | None = None  # set by the planner, as it tries what fits
    speculation: Speculation = _NO_SPECULATION  # likewise
    awaits_mtp: bool = False  # likewise: the MTP layer is left out, since the model would have to wait for its weights
    draft_would_lower: str = ""  # likewise: what would lose precision for the draft model, which is left out for that
    # Requests that are derived from this one share them.
    footprints: Footprints | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.footprints is None or not self.footprints.is_for(self.profile, self.overhead):
            object.__setattr__(self, "footprints", Footprints(self.profile, self.overhead))

    @cached_property
    def best_terms(self) -> Terms:
        return best_terms(self.spec, self.profile)

    @property
    def terms(self) -> Terms:
        return self.trial_terms or self.best_terms

    def on(self, terms: Terms, step_tokens: int | None = None) -> "PlanRequest":
        """Returns the request with its limits and sizes counted on these terms."""
        trial = replace(self, trial_terms=terms, step_tokens=step_tokens or self.step_tokens)
        vars(trial).update({name: getattr(self, name) for name in _SAME_IN_TRIALS})
        return trial

    def speculating(self, speculation: Speculation) -> "PlanRequest":
        """Returns the request with its limits and sizes counted for this much speculative decoding."""
        trial = replace(self, speculation=speculation)
        if speculation.draft == self.speculation.draft:  # or else a worker's host RAM differs, and so what is offered
            vars(trial).update({name: getattr(self, name) for name in _SAME_IN_TRIALS})
        return trial

    @property
    def wanted_speculation(self) -> list[Speculation]:
        """What speculative decoding could use, the best first."""
        profile = self.profile
        if not (self.spec.speculation and profile.can_verify_drafts):
            return []
        rollback = Speculation(RECURRENT_DRAFT_TOKENS if profile.is_recurrent else 0)
        wanted = []
        if draft := self.draft:
            wanted.append(replace(rollback, draft_on_cpu=draft.planned(False), draft_on_gpu=draft.planned(True)))
        if self._may_run_mtp:
            wanted.append(replace(rollback, mtp=True))
        return [*wanted, rollback] if rollback.draft_tokens else wanted

    @property
    def _may_run_mtp(self) -> bool:
        return self.spec.speculation and self.profile.mtp is not None and self.mode is Mode.PIPELINE

    @cached_property
    def workload(self) -> Workload:
        """It is the same on all terms, so that the times of any two layouts can be compared."""
        has_gpus = any(pool.is_gpu for pool in self.inventory.pools)
        step_tokens = gpu_step_sizes(self.profile)[-1] if has_gpus else CPU_STEP_TOKENS
        return Workload(self.profile, self.best_terms.max_seq_len, self.spec.max_concurrency, step_tokens)

    @cached_property
    def cached(self) -> CachedLayers:
        return CachedLayers(self.caches, model_digest(self.model))

    def on_terms_of(self, plan: ReplicaPlan) -> "PlanRequest":
        in_ram = any(shard.experts_in_ram for shard in plan.shards)
        lowest = max(plan.precision, self.spec.quantization.preferred, key=lambda precision: precision.rank)
        terms = Terms(plan.max_seq_len, plan.cache_tokens, plan.cache_precision, lowest, in_ram)
        terms = replace(terms, checkpoints=plan.checkpoints or 0)
        return self.speculating(Speculation.of(plan)).on(terms, plan.step_tokens)

    def most_cache_tokens(self, context: int) -> int:
        """Returns the size up to which the KV cache takes spare memory."""
        for_all_requests = min(context * self.spec.max_concurrency, _MOST_SPARE_CACHE_TOKENS)
        return self.spec.cache_tokens or max(context, for_all_requests)

    @property
    def slots(self) -> int | None:
        return self.spec.max_concurrency if self.profile.needs_slots else None

    @property
    def mode(self) -> Mode:
        return self.spec.parallelism.mode

    @property
    def shard_count(self) -> int | None:
        """The number of shards that the spec asks for, if it does."""
        if self.mode is Mode.TENSOR:
            return self.spec.shard_count or self.spec.parallelism.group_size
        return self.spec.shard_count or None

    @property
    def group_size(self) -> int:
        """The size of a tensor-parallel group, or the smallest that would do if the spec leaves it open."""
        if self.mode is Mode.PIPELINE:
            return 1
        asked = self.shard_count if self.mode is Mode.TENSOR else self.spec.parallelism.group_size
        return asked or 2

    @cached_property
    def spec_digest(self) -> str:
        """A fingerprint of the parts of the spec that shape a plan. Stored plans have it, so its recipe must stay."""
        spec = self.spec
        parts: list[object] = [spec.placement.strategy, spec.shard_count, spec.placement.headroom_percent, spec.use_gpu]
        if self.slots:
            parts.append(self.slots)
        if self.mode is not Mode.PIPELINE:
            parts.append(spec.parallelism.to_json())
        parts.append([shard.to_json() for shard in spec.shards])
        if spec.quantization.cache is not CachePrecision.AUTO:
            parts.append(spec.quantization.cache)
        if spec.placement.experts_in_ram is not ExpertPlacement.AUTO and self.profile.has_experts:
            parts.append(spec.placement.experts_in_ram)
        if spec.draft:
            parts.append(spec.draft.to_json())
        return digest([*parts, spec.quantization.allowed, self.best_terms.max_seq_len, self.best_terms.cache_tokens])

    def describes(self, plan: ReplicaPlan) -> bool:
        """Tells whether the plan was made for this model, this spec and these pods."""
        return (plan.model, plan.spec_digest, plan.pods_digest) == (self.model, self.spec_digest, self.pods_digest)

    @property
    def is_spec_unchanged(self) -> bool:
        return self.current is not None and self.current.spec_digest == self.spec_digest

    @property
    def is_recovering(self) -> bool:
        """Whether a model that has served by this spec is down."""
        return self.is_down and bool(self.served_seq_len)

    @cached_property
    def footprint_of(self) -> Callable[[Slice | None, bool], Footprint]:
        """A function that gives the footprint of a slice, or of whole layers, on a GPU or on a CPU."""
        footprints = self.footprints  # a closure over self would be a reference cycle
        assert footprints is not None
        cpu_capacity = self._capacity(self.step_tokens or CPU_STEP_TOKENS)
        gpu_capacity = self._capacity(self.step_tokens or gpu_step_sizes(self.profile)[-1])
        draft_bytes = self.speculation.draft_bytes
        return lambda part, gpu: footprints.get(part, gpu, gpu_capacity if gpu else cpu_capacity, draft_bytes(gpu))

    @cached_property
    def gpu_host_bytes(self) -> int:
        """A GPU worker's host RAM without any experts, on the best terms. A later plan may give it those."""
        context = self.best_terms.max_seq_len
        step_tokens = gpu_step_sizes(self.profile)[0]
        capacity = ShardCapacity(self.most_cache_tokens(context), context, self.slots or 1, step_tokens)
        capacity = replace(capacity, mtp=self._may_run_mtp)
        own = gpu_host_bytes(self.profile, capacity, self.spec.quantization.preferred, self.group_size)
        return own + (self.draft.host_bytes if self.draft and self.speculation.draft else 0)

    @cached_property
    def offered(self) -> Inventory:
        """The inventory, as far as this model's workers can use it."""
        return self.inventory.limited_by_host_ram(self.gpu_host_bytes)

    @cached_property
    def limits(self) -> MemoryLimits:
        terms = self.terms
        precisions = self.spec.quantization.preferred.down_to(terms.lowest_weights)
        with_experts_in_ram = precisions if terms.experts_in_ram else []
        if self.profile.is_float and Precision.INT8 in precisions:  # that gives way before the experts do
            with_experts_in_ram = [precision for precision in with_experts_in_ram if precision is not Precision.FULL]
        return MemoryLimits(
            footprint=self.footprint_of(None, False),
            gpu_footprint=self.footprint_of(None, True),
            precisions=precisions,
            headroom_percent=self.spec.placement.headroom_percent,
            precisions_with_experts_in_ram=with_experts_in_ram,
            gpu_host_bytes=self.gpu_host_bytes,
            avoids_cpus=terms.cpus is CpuUse.FEWEST and self.mode is Mode.PIPELINE,
        )

    def memory_of(self, shard: PlannedShard) -> int:
        return self._device_and_host_bytes(shard)[0]

    def host_memory_of(self, shard: PlannedShard) -> int:
        """Returns the host RAM of a GPU's worker."""
        return self.gpu_host_bytes + self._device_and_host_bytes(shard)[1]

    def table_bytes_of(self, shard: Shard) -> int:
        """Returns the host RAM of the lookup tables that a GPU shard holds. Only a first shard has any."""
        return 0 if shard.layer_start else self.limits.table_bytes(shard.weights)

    def cpu_allowance(self, shard: PlannedShard) -> float:
        """Returns how many more bytes a CPU shard may take than it needs."""
        needed = self.memory_of(shard)
        spare = after_headroom(shard.device.budget, self.limits.headroom_percent) - needed
        if spare >= needed:  # an update can then load beside this plan, which must stay so
            spare -= needed
        return _CPU_SHARE_OF_SPARE * spare

    def checkpoint_bytes_of(self, shard: PlannedShard) -> int:
        """Returns the host RAM that each of the shard's checkpoints takes."""
        return int(self.footprint_of(shard.slice, shard.device.pool.is_gpu).checkpoint[shard.start, shard.end])

    def holds(self, shard: PlannedShard) -> bool:
        on_device, in_ram = self._device_and_host_bytes(shard)
        available = after_headroom(shard.device.budget, self.limits.headroom_percent)
        if shard.device.pool.shares_host_memory and not shard.experts_in_ram:
            return on_device + in_ram <= available
        return on_device <= available and in_ram <= self.limits.ram_for_experts(shard.device)

    def smallest_shard_bytes(self, gpu: bool) -> int:
        return self._smallest_shard_bytes[gpu]

    def is_too_small(self, pool: DevicePool) -> bool:
        return after_headroom(pool.budget, self.limits.headroom_percent) < self.smallest_shard_bytes(pool.is_gpu)

    def planned_shards(self, plan: ReplicaPlan) -> list[PlannedShard]:
        """Returns a plan's shards in the form that the search uses, without those whose devices are gone."""
        planned = []
        for shard in plan.shards:
            if pool := self.offered.pool_of(shard):
                device = PlannedDevice(shard.slot, pool, shard.budget_bytes)
                start, end = shard.layer_start, shard.layer_end
                in_ram = (shard.experts_in_ram or 0) if pool.is_gpu else 0
                planned.append(PlannedShard(device, start, end, shard.weights, shard.rank, shard.slice, in_ram))
        return planned

    def check_against_model(self) -> None:
        """Raises SpecError if the spec asks for what this model cannot do on any nodes."""
        spec = self.spec
        layers = len(self.profile.layers)
        if spec.ranges and spec.ranges[-1][1] != layers:
            raise SpecError(
                f"spec.shards ends at layer {spec.ranges[-1][1]}, but the model has {layers} layers; "
                f"the ranges must cover 0-{layers}"
            )
        ShareCounts.of(self.profile).check(self.group_size)
        range_count = (self.shard_count or 1) // self.group_size
        asked = f"{range_count} {'shards' if self.mode is Mode.PIPELINE else 'groups'}"
        if range_count > layers:
            raise SpecError(f"{asked} are more than the model's {layers} layers; ask for fewer")
        boundaries = self.profile.cuts
        for start, end in pairwise(boundaries):
            lacks_mixer = self.profile.layers[end - 1].lacks_mixer
            why = f"layers {start}-{end} share {'one mixer' if lacks_mixer else 'a cache'} and cannot be cut"
            if self.profile.layers[end - 1].reads_token_ids:
                why = f"layers {start}-{end} must be in the first shard, which alone has the tokens' ids"
            if inside := [layer for layer, _ in spec.ranges if start < layer < end]:
                raise SpecError(f"spec.shards cuts at layer {inside[0]}, but {why}; keep them in one shard")
            if end - start > 1 and range_count >= len(boundaries):
                raise SpecError(f"{asked} are too many, as {why}; ask for {len(boundaries) - 1} at most")
        model_limit = self.profile.max_seq_len
        if spec.model.max_seq_len > model_limit:
            raise SpecError(
                f"spec.model.maxSeqLen is {spec.model.max_seq_len}, above the model's own {model_limit}; lower it"
            )

    def _capacity(self, step_tokens: int) -> ShardCapacity:
        terms = self.terms
        return ShardCapacity(
            terms.cache_tokens,
            terms.max_seq_len,
            self.slots or 1,
            step_tokens,
            terms.cache_precision,
            terms.checkpoints,
            self.speculation.draft_tokens,
            self.speculation.mtp,
        )

    def _device_and_host_bytes(self, shard: PlannedShard) -> tuple[int, int]:
        sizes = self.footprint_of(shard.slice, shard.device.pool.is_gpu)
        return sizes.with_experts_in_ram(shard.precision, shard.start, shard.end, shard.experts_in_ram)

    @cached_property
    def _smallest_shard_bytes(self) -> dict[bool, int]:
        """The least that any shard takes, by whether it is on a GPU."""
        thinnest = None if self.mode is Mode.PIPELINE else ShareCounts.of(self.profile).thinnest
        smallest = {}
        for gpu in (False, True):
            sizes = self.footprint_of(thinnest, gpu)
            memory = sizes.memory[self.limits.lowest_precision]
            smallest[gpu] = int(memory[0, -1] if self.mode is Mode.TENSOR else memory[sizes.allowed].min())
        return smallest


def served_context(plans: Iterable[ReplicaPlan], request: PlanRequest) -> int | None:
    """Returns the context that clients were told of for this model and spec, from the plans in a status.

    A plan that has never been loaded has told nobody, so it only passes on what earlier ones did.
    """
    contexts = (
        plan.max_seq_len if all(shard.device for shard in plan.shards) else plan.served_seq_len
        for plan in plans
        if (plan.model, plan.spec_digest) == (request.model, request.spec_digest)
    )
    return max(filter(None, contexts), default=None)
