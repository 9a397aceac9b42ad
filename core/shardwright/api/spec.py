"""What a user may ask for. The CRD is generated from these types, descriptions included.

Each check across fields stands twice, with one message: as CEL for the API server, and in Python for local mode.
"""

import re
from enum import StrEnum
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, StringConstraints, model_validator

from shardwright.quantity import parse_quantity
from shardwright.records import Record

GROUP, VERSION, KIND, PLURAL = "shardwright.dev", "v1alpha1", "InferenceCluster", "inferenceclusters"
API_VERSION = f"{GROUP}/{VERSION}"
MAX_SHARDS = 64
MAX_REPLICAS = 64
MAX_TOKENS = 2**24
DRAFT_FIELD = "spec.model.draft.source"

# It names a Service.
NAME_PATTERN = "^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$"
NAME_RULE = "metadata.name must be up to 63 lower-case letters, digits and dashes, and start with a letter"

_HUB = "hf://[-_.A-Za-z0-9]+/[-_.A-Za-z0-9]+(:[-_.A-Za-z0-9]+|/|/[^?#]+[.][Gg][Gg][Uu][Ff])?"
_WEB = "https://[^/?#@ ]+([/?][^# ]*)?"
_SOURCE_PATTERN = f"^({_HUB}|{_WEB}|pvc://[a-z0-9][-.a-z0-9]*(/.*)?|file:///.*)$"
_SOURCE_RULE = (
    "source must be hf://owner/repo, hf://owner/repo:Q4_K_M, hf://owner/repo/file.gguf, https://host/path, "
    "pvc://claim/path or file:///path"
)
_PASSWORD_PATTERN = "^https?://[^/?#]*@"
_NO_PASSWORD = "source must not hold a user or password, which status would show; use a signed URL"
_QUERY_FOR_URLS = "querySecretRef is for an https:// source with no query of its own; remove one of the two"
_DRAFT_CLAIM = "a pvc:// draft must be on the claim of model.source, the only one that is mounted; copy it there"
_DRAFT_HOST = (
    "an https:// draft must be on the host of an https:// model, since both are sent the same credentials; copy it "
    "there, or write a source on the Hugging Face hub as hf://owner/repo"
)
_RANGES_NEED_BALANCER = "loadBalancerSourceRanges is for the type LoadBalancer; set that type, or remove the ranges"
_CONTROL_PATTERN = r"[\x00-\x1f\x7f]"
_NO_CONTROLS = "source must not contain a line break or other control character"
_NO_DOTS = "source must not contain '..' as a step of its path"
_BOTH_ENDS = "layerStart and layerEnd come together; give both or neither"
_START_BELOW_END = "layerStart must be below layerEnd, which is exclusive"
_ALL_OR_NONE = "give layer ranges to all shards or to none"
_COVER = "layer ranges must not overlap or leave a gap: the first starts at 0, each other where the one before ends"
_UNIQUE_NAMES = "shard names must differ"
_COUNT_AGREES = "placement.shardCount differs from the number of shards; remove it"
_MINIMUM_FIRST = "minimum must not be better than preferred (the order is Full, Int8, Int4)"
_CACHE_HOLDS_ONE = "cacheTokens must be at least model.maxSeqLen, or the longest request could never run"
_THRESHOLDS = "int4Below must not be above int8Below"
_ONE_VALUE = "give value or valueFrom, not both"
_NO_GROUPS = "groupSize is for the modes Tensor and Hybrid; set one, or remove it"
_WHOLE_GROUPS = "the number of shards must be groupSize in Tensor mode, and a multiple of it (by default 2) in Hybrid"
_NO_RANGES = "shards of a tensor group share their layers; remove layerStart and layerEnd, or use the mode Pipeline"
_NODES_ONCE = "replicas run on separate nodes, so shards cannot name nodes; use placement.nodeSelector"

ObjectName = Annotated[str, StringConstraints(max_length=253, pattern="^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$")]
LabelValue = Annotated[str, StringConstraints(max_length=63, pattern="^([A-Za-z0-9]([-_.A-Za-z0-9]*[A-Za-z0-9])?)?$")]
WebOrigin = Annotated[str, StringConstraints(max_length=300, pattern=r"^([*]|[a-z][-+.a-z0-9]*://[^A-Z/?#@* ]+)$")]
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_CIDR_PATTERN = f"^(({_OCTET}[.]){{3}}{_OCTET}/(3[0-2]|[12]?[0-9])|[0-9a-fA-F]*:[0-9a-fA-F:]+/[0-9]{{1,3}})$"
Cidr = Annotated[str, StringConstraints(max_length=43, pattern=_CIDR_PATTERN)]
Cores = (
    Annotated[int, Field(ge=0)]
    | Annotated[str, StringConstraints(max_length=16, pattern=r"^([0-9]+m|[0-9]+(\.[0-9]{1,3})?)$")]
)

Bytes = (
    Annotated[int, Field(ge=1)]
    | Annotated[str, StringConstraints(max_length=24, pattern=r"^[0-9]{1,15}(\.[0-9]{1,3})?(k|[MGT]|[KMGT]i)?$")]
)


class Precision(StrEnum):
    """How exactly weights are held or activations are sent, from the best to the smallest."""

    FULL = "Full"
    INT8 = "Int8"
    INT4 = "Int4"

    @property
    def rank(self) -> int:
        """0 is the best."""
        return _PRECISIONS.index(self)

    def down_to(self, lowest: "Precision") -> list["Precision"]:
        """Returns this precision and the lower ones as far as `lowest`."""
        return _PRECISIONS[self.rank : lowest.rank + 1]


_PRECISIONS = list(Precision)  # iterating over an enum is slow, and the planner ranks precisions all the time


class CachePrecision(StrEnum):
    """How exactly the KV cache holds keys and values, or that the planner chooses."""

    AUTO = "Auto"
    FULL = "Full"
    INT8 = "Int8"


class ToolFormatName(StrEnum):
    """A family's way of writing tool calls, or that the chat template tells it."""

    AUTO = "Auto"
    HERMES = "Hermes"
    QWEN_XML = "QwenXml"
    LLAMA = "Llama3"
    MISTRAL = "Mistral"
    MISTRAL_NAMED = "MistralArgs"
    GEMMA = "Gemma4"
    HARMONY = "Harmony"
    GLM_45 = "Glm45"
    GLM_47 = "Glm47"
    DEEPSEEK_31 = "DeepSeek31"
    DEEPSEEK_4 = "DeepSeek4"
    MINIMAX = "MiniMax"
    GRANITE = "Granite3"
    NEMOTRON = "Nemotron2"
    PROMPTED = "Prompted"


class ExpertPlacement(StrEnum):
    """Whether a GPU shard may keep experts in its node's RAM."""

    AUTO = "Auto"
    NEVER = "Never"


class Strategy(StrEnum):
    """What the planner aims for when it splits the layers."""

    FASTEST = "Fastest"
    PACK = "Pack"
    EVEN = "Even"
    PROPORTIONAL = "Proportional"


class Mode(StrEnum):
    """How shards share the model: by layers, within layers, or both."""

    PIPELINE = "Pipeline"
    TENSOR = "Tensor"
    HYBRID = "Hybrid"


class ServiceType(StrEnum):
    """From where a model's Service can be reached."""

    CLUSTER_IP = "ClusterIP"
    NODE_PORT = "NodePort"
    LOAD_BALANCER = "LoadBalancer"


def shown_source(source: str) -> str:
    """The source as messages and clients may see it: without a URL's query, which may be a signature."""
    return source.partition("?")[0] if source.startswith(("http://", "https://")) else source


def _cel(*rules: tuple[str, str]) -> dict[str, Any]:
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in rules]}


def _require(holds: object, message: str) -> None:
    if not holds:
        raise ValueError(message)


class Section(Record):
    """A part of the spec. Unlike other records it refuses unknown fields, which are usually typing mistakes."""

    model_config = ConfigDict(extra="forbid")


class Reference(Section):
    """The name of another object in the same namespace."""

    name: ObjectName = Field(description="The object's name. It must be in the InferenceCluster's namespace.")


class TokenSecretRef(Reference):
    """The Secret that holds the token for a model's source."""

    key: str = Field("token", max_length=253, description="The key in the Secret that holds the token.")


class QuerySecretRef(Reference):
    """The Secret that holds the query of a signed URL."""

    key: str = Field(
        "query",
        max_length=253,
        pattern="^[-._A-Za-z0-9]+$",
        description="The key in the Secret that holds the query, which is the part of the URL after the question mark.",
    )


class ApiKeySecretRef(Reference):
    """The Secret that holds the keys which clients must send."""

    key: str | None = Field(
        None,
        max_length=253,
        pattern="^[-._A-Za-z0-9]+$",
        description="The one entry of the Secret to read. If unset, all entries are read.",
    )


_SOURCE_CEL = _cel(
    (f"!self.matches('{_PASSWORD_PATTERN}')", _NO_PASSWORD),
    (f"!self.matches(r'{_CONTROL_PATTERN}')", _NO_CONTROLS),
    (f"self.matches('{_SOURCE_PATTERN}')", _SOURCE_RULE),
    ("!(self + '/').contains('/../')", _NO_DOTS),
)
_SAME_ORIGIN_CEL = "self.draft.source.split('/', 4)[2] == self.source.split('/', 4)[2]"


def _check_source(source: str) -> None:
    _require(not re.match(_PASSWORD_PATTERN, source), _NO_PASSWORD)
    _require(not re.search(_CONTROL_PATTERN, source), _NO_CONTROLS)
    _require(re.fullmatch(_SOURCE_PATTERN, source), f"{_SOURCE_RULE}, not {shown_source(source)!r}")
    _require("/../" not in f"{source}/", _NO_DOTS)


def _origin(source: str, scheme: str) -> str | None:
    """Returns the host or the claim of a source with this scheme."""
    return source.split("/")[2] if source.startswith(f"{scheme}://") else None


class DraftSpec(Section):
    """A small model with the same vocabulary, whose tokens the model verifies several at a time."""

    source: str = Field(
        max_length=4096,
        description="Where the draft model is, in any form of model.source. It is read with the model's Secrets.",
        json_schema_extra=_SOURCE_CEL,
    )
    revision: str = Field(
        "main",
        min_length=1,
        max_length=255,
        description="The branch, tag or commit of an hf:// draft. Like the model's, it is resolved to a commit once.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_source(self.source)
        return self


class ModelSpec(Section):
    """Where the model comes from, and how long a context it is served with."""

    model_config = ConfigDict(
        json_schema_extra=_cel(
            (
                "!has(self.querySecretRef) || (self.source.startsWith('https://') && !self.source.contains('?'))",
                _QUERY_FOR_URLS,
            ),
            (
                "!has(self.draft) || !self.draft.source.startsWith('pvc://')"
                f" || (self.source.startsWith('pvc://') && {_SAME_ORIGIN_CEL})",
                _DRAFT_CLAIM,
            ),
            (
                "!has(self.draft) || !self.draft.source.startsWith('https://') || !self.source.startsWith('https://')"
                f" || {_SAME_ORIGIN_CEL}",
                _DRAFT_HOST,
            ),
        )
    )

    source: str = Field(
        max_length=4096,  # signed URLs are long
        description="Where the model is: a folder with a safetensors checkpoint, or a .gguf file (the first one, if "
        "it is split). The forms are hf://owner/repo[/file.gguf], hf://owner/repo:Q4_K_M for the GGUF of that "
        "quantization, a link to a page of the Hugging Face hub, https://host/path, pvc://claim/path "
        "and, outside a cluster, file:///path. Those who can read the InferenceCluster or its ConfigMap "
        "can read a URL's query here, so give a signature with querySecretRef.",
        json_schema_extra=_SOURCE_CEL,
    )
    revision: str = Field(
        "main",
        min_length=1,
        max_length=255,
        description="The branch, tag or commit of an hf:// source. It is resolved to a commit once, and all pods use "
        "that commit. To follow a branch that has moved, set its new commit here. Any value but main replaces the "
        "revision in a pasted link.",
    )
    token_secret_ref: TokenSecretRef | None = Field(
        None, description="A Secret with a Hugging Face token, for gated and private models."
    )
    query_secret_ref: QuerySecretRef | None = Field(
        None,
        description="A Secret with the query of a signed URL, which is added to an https:// source. Renewing the "
        "signature in the Secret needs no restart, and nothing is fetched again.",
    )
    max_seq_len: int = Field(
        0,
        ge=0,
        le=MAX_TOKENS,
        description="The context length: the most tokens that a prompt and its answer may have together. 0 means the "
        "longest that fits, up to the model's own limit or cacheTokens. The plan's maxSeqLen has the result.",
    )
    tool_format: ToolFormatName = Field(
        ToolFormatName.AUTO,
        description="The format in which the model writes tool calls. Auto takes it from the chat template. Prompted "
        "describes the tools in the system message, which is always done if the template takes no tools. A change "
        "applies to the next request, and loads nothing again.",
    )
    draft: DraftSpec | None = Field(
        None,
        description="A draft model for speculative decoding, which runs beside the last shard. It must have the "
        "model's vocabulary. Its memory can shorten an automatic context or move experts to RAM, but never lowers a "
        "precision. If it cannot be read or does not fit so, the model serves without it.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_source(self.source)
        is_bare_url = self.source.startswith("https://") and "?" not in self.source
        _require(is_bare_url or not self.query_secret_ref, _QUERY_FOR_URLS)
        if self.draft:
            _require(_origin(self.draft.source, "pvc") in (None, self.claim), _DRAFT_CLAIM)
            hosts = {_origin(source, "https") for source in self.sources.values()} - {None}
            _require(len(hosts) < 2, _DRAFT_HOST)
        return self

    @property
    def sources(self) -> dict[str, str]:
        """Every source that the pods read, by its field."""
        return {"spec.model.source": self.source} | ({DRAFT_FIELD: self.draft.source} if self.draft else {})

    @property
    def claim(self) -> str | None:
        """The PersistentVolumeClaim that a pvc:// source names."""
        return _origin(self.source, "pvc")


class Toleration(Section):
    """A taint that pods may run under."""

    key: str = Field(
        "", max_length=317, description="The taint's key. An empty key with the operator Exists matches every taint."
    )
    operator: Literal["Equal", "Exists"] = Field(
        "Equal", description="Equal requires the taint's value to match too, and Exists does not."
    )
    value: LabelValue = Field("", description="The taint's value, if the operator is Equal.")
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = Field(
        "", description="The taint's effect. An empty one matches all effects."
    )
    toleration_seconds: int | None = Field(None, description="How long a pod stays after a NoExecute taint appears.")


class Placement(Section):
    """Which nodes the planner may use, and how it chooses among them."""

    strategy: Strategy = Field(
        Strategy.FASTEST,
        description="How layers are divided among devices. Fastest minimizes the time per token. Pack fills the "
        "largest devices first. Even gives each shard the same number of layers. Proportional assigns "
        "layers in proportion to free memory.",
    )
    shard_count: int | None = Field(
        None,
        ge=1,
        le=MAX_SHARDS,
        description="The number of shards in each replica. There may be fewer while nodes are lost. If unset, the "
        "planner uses as many as it needs.",
    )
    headroom_percent: int = Field(
        10, ge=0, le=90, description="The percentage of each device's memory that plans leave unused."
    )
    experts_in_ram: ExpertPlacement = Field(
        ExpertPlacement.AUTO,
        description="With Auto, a GPU shard keeps the experts that do not fit on its GPU in its node's RAM. With "
        "Never, all experts stay with their layers.",
    )
    node_selector: dict[str, LabelValue] = Field({}, description="Labels that a worker's node must have.")
    tolerations: list[Toleration] = Field([], max_length=64, description="Taints that workers tolerate.")


class Parallelism(Section):
    """Whether shards form tensor-parallel groups, and of what size."""

    model_config = ConfigDict(json_schema_extra=_cel(("self.mode != 'Pipeline' || !has(self.groupSize)", _NO_GROUPS)))

    mode: Mode = Field(
        Mode.PIPELINE,
        description="Pipeline gives each shard whole layers. Tensor gives each shard a slice of every layer. Hybrid "
        "builds a pipeline of tensor-parallel groups.",
    )
    group_size: int | None = Field(
        None,
        ge=2,
        le=MAX_SHARDS,
        description="The number of shards in a tensor-parallel group. If unset, it is 2 in Hybrid mode and all "
        "shards in Tensor mode.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require(self.mode is not Mode.PIPELINE or self.group_size is None, _NO_GROUPS)
        return self


class ShardSpec(Section):
    """One shard that the user places by hand."""

    model_config = ConfigDict(
        json_schema_extra=_cel(
            ("has(self.layerStart) == has(self.layerEnd)", _BOTH_ENDS),
            ("!has(self.layerStart) || !has(self.layerEnd) || self.layerStart < self.layerEnd", _START_BELOW_END),
        )
    )

    name: str | None = Field(
        None,
        max_length=63,
        pattern="^[a-z0-9]([-a-z0-9]*[a-z0-9])?$",
        description="The shard's name in the plan and in its Deployment's labels. If unset, it is named after its "
        "node.",
    )
    node: ObjectName | None = Field(
        None, description="The node to run the shard on. It is never moved elsewhere. If unset, the planner chooses."
    )
    layer_start: int | None = Field(None, ge=0, description="The shard's first layer, counted from 0.")
    layer_end: int | None = Field(None, ge=0, description="The end of the shard's layer range, which is exclusive.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require((self.layer_start is None) == (self.layer_end is None), _BOTH_ENDS)
        if self.layer_start is not None and self.layer_end is not None:
            _require(self.layer_start < self.layer_end, f"{_START_BELOW_END} ({self.layer_start}-{self.layer_end})")
        return self


class Quantization(Section):
    """The precisions that weights, the KV cache and links may have, and the packet loss that lowers a link's."""

    model_config = ConfigDict(
        json_schema_extra=_cel(
            ("self.preferred == 'Full' || self.minimum == 'Int4' || self.minimum == self.preferred", _MINIMUM_FIRST),
            ("self.int4Below <= self.int8Below", _THRESHOLDS),
        )
    )

    preferred: Precision = Field(
        Precision.FULL,
        description="The highest precision for weights, which is used wherever it fits. Full leaves the weights as "
        "they are stored.",
    )
    minimum: Precision = Field(
        Precision.INT4, description="The lowest precision allowed, for both weights and the activations on links."
    )
    cache: CachePrecision = Field(
        CachePrecision.AUTO,
        description="The precision of the KV cache. Full is 16 bits, and Int8 takes about half of that memory. Auto "
        "is Full, and becomes Int8 when memory is short, unless minimum is Full.",
    )
    int8_below: float = Field(
        0.95,
        ge=0,
        le=1,
        description="If a link delivers less than this fraction of its packets, the plan avoids it. If it cannot be "
        "avoided, its activations are sent as Int8.",
    )
    int4_below: float = Field(
        0.8,
        ge=0,
        le=1,
        description="If a link that cannot be avoided delivers less than this fraction of its packets, its "
        "activations are sent as Int4.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require(self.preferred.rank <= self.minimum.rank, _MINIMUM_FIRST)
        _require(self.int4_below <= self.int8_below, _THRESHOLDS)
        return self

    @property
    def allowed(self) -> list[Precision]:
        """Best first."""
        return self.preferred.down_to(self.minimum)


class KvCacheSpec(Section):
    """What workers keep of the KV cache in host RAM."""

    copies: bool = Field(
        True,
        description="Whether each worker copies its KV cache to other workers' RAM in the background, so that "
        "conversations go on after a loss without being computed again.",
    )
    host_memory: Bytes | None = Field(
        None,
        description="The most host RAM for each worker's KV store, such as 8Gi. A store has 16Mi even if this is "
        "lower. If unset, the planner sizes the stores from the RAM that is spare.",
    )

    @property
    def host_memory_bytes(self) -> int | None:
        return None if self.host_memory is None else max(int(parse_quantity(self.host_memory)), 1)


class Timeouts(Section):
    """How long members wait for each other."""

    connect_seconds: int = Field(
        10,
        ge=1,
        le=3600,
        description="How long to wait for a connection to a shard, and for a crashed worker to restart.",
    )
    request_seconds: int = Field(
        30,
        ge=1,
        le=3600,
        description="How long one step (a batch's forward pass) may take on one shard before its worker is restarted "
        "as frozen. Steps are sized to take at most a third of this. It does not limit a whole request.",
    )


class FaultTolerance(Section):
    """When a worker counts as failed, and how long requests are held meanwhile."""

    health_interval_seconds: int = Field(
        1, ge=1, le=300, description="The time between health checks, which is also each check's timeout."
    )
    failure_threshold: int = Field(
        3, ge=1, le=100, description="A worker has failed after this many missed health checks or crashes in a row."
    )
    max_retries: int = Field(
        10,
        ge=0,
        le=1000,
        description="How many times a request may be replayed without producing a new token, and how many times a "
        "failed load is retried before its node is quarantined.",
    )
    hold_seconds: int = Field(
        60,
        ge=0,
        le=3600,
        description="How long a request, new or in mid-stream, waits while no plan can serve it and no worker's load "
        "advances, before it fails.",
    )

    @property
    def patience(self) -> int:
        """The seconds of silence that mean a failure."""
        return self.health_interval_seconds * self.failure_threshold


class KeyRef(Reference):
    """One key of a Secret or a ConfigMap."""

    key: str = Field(max_length=253, description="The key to read.")


class EnvSource(Section):
    """Where an environment variable gets its value."""

    secret_key_ref: KeyRef | None = Field(None, description="A key of a Secret.")
    config_map_key_ref: KeyRef | None = Field(None, description="A key of a ConfigMap.")


class EnvVar(Section):
    """An environment variable of the pods."""

    model_config = ConfigDict(json_schema_extra=_cel(("!has(self.value) || !has(self.valueFrom)", _ONE_VALUE)))

    name: str = Field(max_length=253, pattern="^[A-Za-z_][-_.A-Za-z0-9]*$", description="The variable's name.")
    value: str | None = Field(None, max_length=32768, description="The variable's value.")
    value_from: EnvSource | None = Field(None, description="The Secret or ConfigMap to read the value from.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require(self.value is None or self.value_from is None, _ONE_VALUE)
        return self


class Quantities(Section):
    """The requests or the limits of a container."""

    cpu: Cores | None = Field(None, description="A number of CPUs, such as 4 or 500m.")
    memory: Bytes | None = Field(None, description="An amount of RAM, such as 2Gi.")

    def as_resource_list(self) -> dict[str, str]:
        return {name: str(quantity) for name, quantity in self.to_json().items()}


class GatewayResources(Section):
    """What a gateway's container requests, and what it is limited to."""

    requests: Quantities = Field(
        Quantities(), description="The requests. By default they are 50m and 640Mi, or the limits if those are lower."
    )
    limits: Quantities = Field(Quantities(), description="The limits. By default there are none.")


class GatewayPods(Section):
    """Where gateways run, and with which resources."""

    node_selector: dict[str, LabelValue] = Field({}, description="Labels that a gateway's node must have.")
    tolerations: list[Toleration] = Field([], max_length=64, description="Taints that gateways tolerate.")
    resources: GatewayResources = Field(GatewayResources(), description="Each gateway's requests and limits.")


class ServiceSpec(Section):
    """The Service through which clients reach the gateways."""

    model_config = ConfigDict(
        json_schema_extra=_cel(
            ("self.type == 'LoadBalancer' || size(self.loadBalancerSourceRanges) == 0", _RANGES_NEED_BALANCER)
        )
    )

    type: ServiceType = Field(
        ServiceType.CLUSTER_IP,
        description="The Service's type. With NodePort or LoadBalancer, the NetworkPolicy admits everyone to the API, "
        "so set apiKeySecretRef too.",
    )
    annotations: dict[str, str] = Field({}, description="The Service's annotations, such as a load balancer's.")
    load_balancer_source_ranges: list[Cidr] = Field(
        [],
        max_length=64,
        description="The clients that a load balancer admits, such as 192.168.0.0/16. By default it admits all.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require(self.type is ServiceType.LOAD_BALANCER or not self.load_balancer_source_ranges, _RANGES_NEED_BALANCER)
        return self

    @property
    def is_exposed(self) -> bool:
        """Whether it is meant to be reached from outside the cluster."""
        return self.type is not ServiceType.CLUSTER_IP


class Pods(Section):
    """Settings for the pods of workers and gateways."""

    runtime_class_name: ObjectName | None = Field(
        None, description="The workers' RuntimeClass. For NVIDIA GPUs on k3s, set it to nvidia."
    )
    priority_class_name: ObjectName | None = Field(None, description="The PriorityClass of workers and gateways.")
    cpu: Cores | None = Field(None, description="Each worker's CPU request, such as 4 or 500m.")
    limits: Quantities = Field(
        Quantities(),
        description="Each worker's limits, which a ResourceQuota may require. Plans give a worker no more RAM than "
        "its memory limit.",
    )
    env: list[EnvVar] = Field([], max_length=128, description="Environment variables for workers and gateways.")
    labels: dict[str, LabelValue] = Field({}, description="Extra labels for the pods of workers and gateways.")
    annotations: dict[str, str] = Field({}, description="Annotations for the pods of workers and gateways.")
    image_pull_secrets: list[Reference] = Field([], max_length=16, description="Secrets to pull the image with.")


_RANGED = "has(s.layerStart) && has(s.layerEnd)"
_COUNT = "(has(self.placement.shardCount) ? self.placement.shardCount : size(self.shards))"
_GROUP = "(has(self.parallelism.groupSize) ? self.parallelism.groupSize : 2)"


class Spec(Section):
    """All that a user declares about one InferenceCluster."""

    model_config = ConfigDict(
        json_schema_extra=_cel(
            (
                "!has(self.placement.shardCount) || size(self.shards) == 0"
                " || size(self.shards) == self.placement.shardCount",
                _COUNT_AGREES,
            ),
            ("self.cacheTokens == 0 || self.cacheTokens >= self.model.maxSeqLen", _CACHE_HOLDS_ONE),
            (
                f"self.parallelism.mode == 'Hybrid' ? {_COUNT} % {_GROUP} == 0"
                f" : !has(self.parallelism.groupSize) || {_COUNT} in [0, self.parallelism.groupSize]",
                _WHOLE_GROUPS,
            ),
            ("self.parallelism.mode == 'Pipeline' || self.shards.all(s, !has(s.layerStart))", _NO_RANGES),
            ("self.replicas <= 1 || self.shards.all(s, !has(s.node))", _NODES_ONCE),
        )
    )

    model: ModelSpec = Field(description="The model to serve.")
    replicas: int = Field(
        1,
        ge=0,
        le=MAX_REPLICAS,
        description="The number of pipelines, each of which holds the whole model on its own nodes. kubectl scale "
        "and autoscalers set this field. 0 removes every worker.",
    )
    idle_seconds: int = Field(
        0,
        ge=0,
        le=30 * 86400,
        description="After this long without a request, the workers are removed. The next request brings them back "
        "(one replica, if replicas is 0). 0 turns this off.",
    )
    gateways: int = Field(
        1, ge=1, le=16, description="The number of gateways behind the Service. They are spread over nodes."
    )
    gateway: GatewayPods = Field(
        GatewayPods(), description="The gateways' placement and resources. Changing them replaces only the gateways."
    )
    service: ServiceSpec = Field(
        ServiceSpec(), description="The type and annotations of the model's Service. Changing them replaces no pod."
    )
    cache_tokens: int = Field(
        0,
        ge=0,
        le=MAX_TOKENS,
        description="The size of the KV cache in tokens, which all requests on a replica share. 0 means enough for "
        "one request of the full context length, and for more of them where memory is spare.",
    )
    kv_cache: KvCacheSpec = Field(
        KvCacheSpec(),
        description="The workers' KV stores, which hold pages of the KV cache in host RAM. A change applies to the "
        "running plan, and replaces no pod.",
    )
    max_concurrency: int = Field(
        8,
        ge=1,
        le=1024,
        description="How many requests a gateway runs at once on one replica. The rest wait in a queue. In a model "
        "with sliding-window or recurrent layers each of them needs its own memory, so changing this "
        "makes a new plan.",
    )
    prefix_reuse: bool = Field(
        True,
        description="Turns on prefix caching: a request's KV cache is kept for later requests that have the same "
        "prefix, API key and cache_salt.",
    )
    speculation: bool = Field(
        True,
        description="Turns on speculative decoding. Draft tokens come from the request's own text, and from "
        "model.draft or the model's own MTP layer. They are verified in one step, when that saves time. "
        "Turning it off replaces a plan that has a draft model or the MTP layer.",
    )
    standby_fetch: bool = Field(
        True,
        description="While nothing else changes, nodes fetch to their weight caches what they would need if another "
        "node were lost, as far as the caches have room.",
    )
    encryption: bool = Field(
        True,
        description="Turns on mutual TLS for the links between pods. Plans, reports and probes are authenticated "
        "either way. Changing this replaces the pods, and nothing serves until the new ones have loaded.",
    )
    api_key_secret_ref: ApiKeySecretRef | None = Field(
        None,
        description="A Secret with the API keys that the gateway accepts, one per line. Editing the Secret needs no "
        "restart. If unset, anyone who can reach the Service can use the model.",
    )
    allowed_origins: list[WebOrigin] = Field(
        [],
        max_length=64,
        description="The origins whose web pages may call the API (CORS), such as https://chat.example.com, in lower "
        "case and with no path or final slash. * allows every origin. By default there are none.",
    )
    parallelism: Parallelism = Field(Parallelism(), description="How the shards of a pipeline divide the model.")
    placement: Placement = Field(
        Placement(),
        description="How the planner chooses the workers' nodes and layer ranges. It does not apply to gateways.",
    )
    shards: list[ShardSpec] = Field(
        [],
        max_length=MAX_SHARDS,
        description="Shards that you place by hand, in pipeline order. placement.strategy decides whatever you leave "
        "unset.",
        json_schema_extra=_cel(
            ("self.all(s, has(s.layerStart)) || self.all(s, !has(s.layerStart))", _ALL_OR_NONE),
            (
                f"size(self) == 0 || !self.all(s, {_RANGED})"
                " || self.map(s, s.layerStart) + [self[size(self) - 1].layerEnd] == [0] + self.map(s, s.layerEnd)",
                _COVER,
            ),
            ("self.all(a, !has(a.name) || self.exists_one(b, has(b.name) && a.name == b.name))", _UNIQUE_NAMES),
        ),
    )
    use_gpu: bool = Field(
        True,
        description="Whether to use GPUs on nodes that have them. If false, workers use only the CPU and the nodes' "
        "free allocatable memory.",
    )
    quantization: Quantization = Field(Quantization(), description="Which precisions the planner may choose.")
    timeouts: Timeouts = Field(Timeouts(), description="How long to wait for a shard before giving up on it.")
    fault_tolerance: FaultTolerance = Field(
        FaultTolerance(), description="How failures are detected, and how long requests wait for recovery."
    )
    pods: Pods = Field(Pods(), description="Settings that are passed on to the pods. Changing them replaces the pods.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require(not self.shards or self.placement.shard_count in (None, len(self.shards)), _COUNT_AGREES)
        _require(not self.cache_tokens or self.cache_tokens >= self.model.max_seq_len, _CACHE_HOLDS_ONE)
        names = [shard.name for shard in self.shards if shard.name]
        _require(len(set(names)) == len(names), _UNIQUE_NAMES)
        count, size = self.shard_count or 0, self.parallelism.group_size
        is_hybrid = self.parallelism.mode is Mode.HYBRID
        _require(count % (size or 2) == 0 if is_hybrid else not size or count in (0, size), _WHOLE_GROUPS)
        _require(self.parallelism.mode is Mode.PIPELINE or not self.ranges, _NO_RANGES)
        _require(self.replicas <= 1 or not any(shard.node for shard in self.shards), _NODES_ONCE)
        if ranges := self.ranges:
            _require(len(ranges) == len(self.shards), _ALL_OR_NONE)
            shown = ", ".join(f"{start}-{end}" for start, end in ranges)
            _require(all(a[1] == b[0] for a, b in pairwise([(0, 0), *ranges])), f"{_COVER} (shards has {shown})")
        return self

    @property
    def draft(self) -> DraftSpec | None:
        """The draft model, unless speculation is off."""
        return self.model.draft if self.speculation else None

    @property
    def ranges(self) -> list[tuple[int, int]]:
        """The layer ranges given by hand."""
        return [(s.layer_start, s.layer_end) for s in self.shards if s.layer_start is not None and s.layer_end]

    @property
    def shard_count(self) -> int | None:
        return len(self.shards) or self.placement.shard_count
