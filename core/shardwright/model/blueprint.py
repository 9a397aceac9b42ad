"""The skeleton that every architecture is described on. The planner counts it, and the worker runs it."""

from dataclasses import dataclass
from enum import Enum, auto


@dataclass(frozen=True)
class Rope:
    """Rotary positions, on the first 2 * len(slowdowns) values of each head."""

    theta: float
    slowdowns: tuple[float, ...]  # by how much each frequency is divided
    gain: float = 1.0
    neighbours: bool = False  # a value turns with the next one, not with the one half a head away
    long: tuple[int, tuple[float, ...]] | None = None  # the slowdowns for a context of more tokens than this

    def slowdowns_for(self, max_seq_len: int) -> tuple[float, ...]:
        return self.long[1] if self.long and max_seq_len > self.long[0] else self.slowdowns


@dataclass(frozen=True)
class Attention:
    heads: int
    key_heads: int
    head_dim: int
    scale: float
    rope: Rope
    window: int | None = None  # how many tokens it sees, its own included
    bias: bool = False
    out_bias: bool = False
    head_norms: bool = False  # on queries and keys
    value_norm: bool = False
    keys_are_values: bool = False
    sinks: bool = False
    gated: bool = False  # each head's query is followed by a gate for its output
    reads: int | None = None  # the earlier layer whose cache it uses, having none of its own

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_dim

    @property
    def working_values(self) -> int:
        return (3 + 3 * self.gated) * self.query_width + 5 * self.key_width


@dataclass(frozen=True)
class DeltaNet:
    """A recurrent layer: a short convolution, then the gated delta rule."""

    key_heads: int
    value_heads: int
    head_dim: int
    kernel: int
    tiled: bool  # value heads cycle through the key heads; otherwise neighbours share one

    @property
    def value_width(self) -> int:
        return self.value_heads * self.head_dim

    @property
    def mixed_width(self) -> int:
        return 2 * self.key_heads * self.head_dim + self.value_width

    @property
    def state_values(self) -> tuple[int, int]:
        """For one request: the convolution's last inputs, and the memory."""
        return (self.kernel - 1) * self.mixed_width, self.value_width * self.head_dim

    @property
    def working_values(self) -> int:
        # The state is there twice during a step. It is as large as head_dim tokens' values, a step's worth or so.
        return 3 * self.mixed_width + (5 + 2 * -(-self.head_dim // 128)) * self.value_width


class Activation(Enum):
    SILU = auto()
    GELU = auto()


@dataclass(frozen=True)
class Mlp:
    width: int
    bias: bool = False


@dataclass(frozen=True)
class Experts:
    count: int
    used: int
    width: int
    normalized: bool = True  # the shares of the chosen add up to 1
    bias: bool = False
    clamp: tuple[float, float] | None = None  # the slope and limit of gpt-oss's activation
    alternating: bool = False  # gate and up rows take turns
    shared: int = 0  # the width of one more that every token uses, behind a gate


@dataclass(frozen=True)
class Layer:
    """With both an MLP and experts, the two run side by side, each between norms of its own."""

    mixer: Attention | DeltaNet
    mlp: Mlp | None = None
    experts: Experts | None = None

    def working_values(self, width: int) -> int:
        """How many values are alive at once for one token."""
        feeding = 3 * self.mlp.width if self.mlp else 0
        if experts := self.experts:
            chosen = experts.used * ((3 + 2 * experts.alternating) * experts.width + width)
            feeding += 4 * experts.count + chosen + 3 * experts.shared + 2 * width
        return 4 * width + max(feeding, self.mixer.working_values)


@dataclass(frozen=True)
class Blueprint:
    vocab_size: int
    width: int
    max_seq_len: int
    epsilon: float
    layers: tuple[Layer, ...]
    activation: Activation = Activation.SILU
    embedding_scale: float = 1.0
    output_norms: bool = False  # what a mixer or an MLP adds is normalized first
    output_scales: bool = False  # each layer ends with a learned factor
    layer_inputs: int = 0  # the width of an embedding that each layer has for itself
    logit_cap: float | None = None

    def link_width(self, cut: int) -> int:
        """What crosses a link before this layer: the hidden state, and the inputs of the layers still to come."""
        return self.width + (len(self.layers) - cut) * self.layer_inputs

    def can_cut(self, before: int) -> bool:
        mixers = (layer.mixer for layer in self.layers[before:])
        return not any(isinstance(m, Attention) and m.reads is not None and m.reads < before for m in mixers)

    @property
    def working_values(self) -> int:
        return max(layer.working_values(self.width) for layer in self.layers) + 4 * (self.link_width(0) - self.width)
