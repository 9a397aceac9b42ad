"""What the operator tells each member (a worker or a gateway), and what members report back."""

from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, SerializerFunctionWrapHandler, field_serializer

from shardwright.api.caches import WeightRange
from shardwright.api.plan import FORMAT_VERSION, Exclusion, ModelRef, PlannedDraft, ReplicaPlan
from shardwright.api.spec import FaultTolerance, Quantization, Section, Timeouts
from shardwright.api.status import Condition, InspectedDraft
from shardwright.model.profile import ModelProfile
from shardwright.quantity import counted
from shardwright.records import Json, Record, digest

API_PORT = 8000
CONTROL_PORT = 8001  # health and metrics, open to all
LINK_PORT = 8002  # and probes, over UDP
OPERATOR_PORT = 8003  # assignments and reports
VOLUME_PATH = "/models"  # where a pvc:// claim is mounted
API_KEYS_VARIABLE = "SHARDWRIGHT_API_KEYS"  # names a file or a folder of them
SOURCE_QUERY_FILE_VARIABLE = "SHARDWRIGHT_SOURCE_QUERY_FILE"  # names a file with the query of a signed URL
DRAIN_SECONDS = 120  # how long a gateway that is told to stop lets answers end
WORKER_GRACE_SECONDS = 3  # how long a worker that is told to stop has, to flush the copies of its KV cache
GATEWAY = "gateway"  # its name among the members; a worker's always ends in a fingerprint
OTHER_GATEWAY = "gateway/"  # begins the name of each that runs beside it


def _ignoring_unknown_fields(section: type[Section]) -> BeforeValidator:
    """A section of the spec refuses unknown fields. But in an assignment they are a later operator's, not mistakes."""
    known = {key for name, field in section.model_fields.items() for key in (name, field.alias)}

    def known_part(value: Any) -> Any:
        return {key: item for key, item in value.items() if key in known} if isinstance(value, dict) else value

    return BeforeValidator(known_part)


class Address(Record):
    """Where a member's link port can be reached."""

    host: str | None = None
    port: int = LINK_PORT
    name: str | None = None  # in DNS, for a pod that moved while the operator was away

    @property
    def hosts(self) -> list[str]:
        return [host for host in (self.host, self.name) if host]


class FaultKind(StrEnum):
    """What a shard's fault is about."""

    WORKER = "Worker"  # it crashed, stopped, or cannot start or load
    HUNG = "Hung"  # it made no progress, so the operator restarts it
    CORDONED = "Cordoned"
    LEFT_OUT = "LeftOut"  # the node is there, and cannot be planned on for another reason
    GONE = "Gone"


class ShardFault(Record):
    """Something that is wrong with a shard's worker or node now."""

    worker: str
    node: str
    kind: str  # a FaultKind, as text since a later operator may know more
    cause: str


class ShownStatus(Record):
    """The part of status that only the operator knows and a gateway shows in /status."""

    conditions: list[Condition] = []
    excluded: list[Exclusion] = []  # while nothing fits
    faults: list[ShardFault] = []
    quantization: Annotated[Quantization, _ignoring_unknown_fields(Quantization)] = Quantization()

    @field_serializer("quantization", mode="wrap")
    def _without_cache(self, quantization: Quantization, serialize: SerializerFunctionWrapHandler) -> Json:
        """Members of the first release refuse an assignment with this field. Each plan has the KV cache's precision."""
        return {key: value for key, value in serialize(quantization).items() if key != "cache"}


class FetchOrder(Record):
    """Weights that a worker is to put in its node's cache, as they would be run, without loading them."""

    model: ModelRef
    range: WeightRange
    standby: bool = False  # nothing waits for them, so they give way to requests and evict nothing that is in use
    optional: bool = False  # a plan can serve without them, so an order that fails counts as carried out

    @classmethod
    def of_draft(cls, draft: PlannedDraft) -> Self:
        return cls(model=draft.model, range=WeightRange.of_draft(draft), optional=True)


class Assignment(Record):
    """A member's whole desired state, so that it needs nothing that it was told before."""

    format_version: int = FORMAT_VERSION
    name: str
    model: ModelRef  # for the gateway to describe; each plan names the one that it serves
    draft: ModelRef | None = None  # for the gateway to describe too; each plan names the one that it runs
    plans: list[ReplicaPlan] = []  # oldest first
    last_epoch: int = 0  # the highest so far, which none of them need have
    asleep: bool = False  # there is no plan, and a request would bring one
    turn_advances: bool = False  # there is no plan, and other models are making room for one
    holding: bool = False  # a gateway holds requests for a plan, so it must not be replaced yet
    addresses: dict[str, Address] = {}  # by member: the newest plan's workers in order, other workers, the gateway
    held_back: list[str] = []  # workers that must load nothing more, since their device may be too small for it
    measuring: list[str] = []  # workers that have no shard, and only open their GPU and report it
    fetch: dict[str, list[FetchOrder]] = {}  # by worker, the most urgent first
    max_concurrency: int = 8
    prefix_reuse: bool = True
    kv_copies: bool = True  # workers copy their KV cache to each other
    speculation: bool = True
    allowed_origins: list[str] = []
    tool_formats: dict[str, str] = {}  # spec.model.toolFormat by source, as text since a later operator may know more
    timeouts: Annotated[Timeouts, _ignoring_unknown_fields(Timeouts)] = Timeouts()
    fault_tolerance: Annotated[FaultTolerance, _ignoring_unknown_fields(FaultTolerance)] = FaultTolerance()
    standing: ShownStatus = ShownStatus()

    @property
    def epoch(self) -> int:
        return max([self.last_epoch, *(plan.epoch for plan in self.plans)])

    def digest(self) -> str:
        return digest(self.to_json())


class Problem(Record):
    """Something that is wrong, as a condition's reason and message."""

    reason: str
    message: str


class LinkReport(Record):
    """A count of the probes from one other member, over the sliding window."""

    sent: int
    received: int
    silent_seconds: float
    round_trip_microseconds: int | None = None
    bytes_per_second: int | None = None  # of the link from that member


class MemberReport(Record):
    """What any member answers to a health check."""

    identity: str = ""  # addresses are reused, so a member says who it is
    assignment: str | None = None  # the digest of the one that it holds
    problem: Problem | None = None
    links: dict[str, LinkReport] = {}

    def beyond(self, known: str) -> Self:
        """Leaves out the model's profile if the caller already has the one with the digest `known`."""
        return self


class WorkerReport(MemberReport):
    """A worker's answer to a health check: its device, and what it has loaded."""

    ready: list[int] = []  # epochs
    failed_loads: int = 0
    loaded_bytes: int = 0
    total_bytes: int = 0
    device: str | None = None
    on_gpu: bool = False
    why_no_gpu: str | None = None  # if its shard was planned for one
    gpu_bytes: int | None = None  # what is free on its GPU, with what its own shards take
    gpu_total_bytes: int | None = None
    gpu_id: str | None = None  # its PCI address, which workers that share one card have in common
    gpu_shares_host_memory: bool = False
    bytes_per_second: int | None = None  # of its device in decode, without the experts in host RAM
    host_bytes_per_second: int | None = None  # of the experts in host RAM
    step_seconds: float = 0  # how long the step under way has taken
    cache_pages: int = 0  # KV cache pages that requests use, or that are kept for prefix caching
    cached: list[WeightRange] | None = None  # on its node's disk, of the assignment's models; None until it has looked
    cache_problem: str | None = None  # why the cache cannot keep what its shards and orders need, as when it is off
    fetched: list[WeightRange] = []  # the orders that it has carried out, as far as its cache allows
    fetch_problem: Problem | None = None  # what holds up the order under way, which it goes on trying
    fetch_bytes: int = 0  # how much of that order is done
    fetch_total_bytes: int = 0
    draft_problem: Problem | None = None  # why it serves without the draft model that its plan has


class Recovery(Record):
    """What it took a gateway to go on with the requests that a fault or a new plan interrupted."""

    id: str  # unique among all gateways
    ended_at: float  # Unix time
    epoch: int  # that they went on in
    requests: int
    restored_tokens: int
    recomputed_tokens: int

    def __str__(self) -> str:
        return (
            f"{counted(self.requests, 'request')} went on in epoch {self.epoch}, with "
            f"{counted(self.restored_tokens, 'token')} restored and {self.recomputed_tokens} computed again"
        )


class Protection(Record):
    """How much of the running requests would outlive the loss of any one worker."""

    running_tokens: int = 0  # that have been computed
    protected_tokens: int = 0


class GatewayReport(MemberReport):
    """A gateway's answer to a health check: the model's profile, its links and its demand."""

    model: ModelRef | None = None  # what `profile` and `problem` are about
    profile: ModelProfile | None = None
    profile_digest: str | None = None
    draft: InspectedDraft | None = None
    connected: list[int] = []  # the epochs that it has links to
    in_use: list[int] = []  # those that new requests go to, and any on which answers are ending
    draining: list[int] = []  # those that it was told to send no new request to
    has_requests: bool = False
    idle_seconds: float = 0
    serving: int | None = None  # the newest epoch that new requests go to
    link_error: str | None = None
    closed: str | None = None  # why it refuses every client: it should have API keys, and has none
    recoveries: list[Recovery] = []  # the latest few, oldest first
    protection: Protection = Protection()

    def beyond(self, known: str) -> Self:
        return self.model_copy(update={"profile": None}) if known == self.profile_digest else self


def is_gateway(member: str) -> bool:
    return member == GATEWAY or member.startswith(OTHER_GATEWAY)


def identity(cluster_uid: str, member: str) -> str:
    return f"{cluster_uid}/{member}"
