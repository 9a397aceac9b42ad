"""Multi-head latent attention (MLA): its sizes and its weights."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from shardwright.api.slices import Share
from shardwright.api.spec import Precision
from shardwright.errors import UnsupportedModelError
from shardwright.model.formats.picker import WeightPicker
from shardwright.model.layers.base import Mixer
from shardwright.model.rope import Rope
from shardwright.model.storage import F16, FLOAT_TYPES, Q8_0, ModuleWeights, TensorType, Transform, Weight, WeightRole
from shardwright.model.tensor_parallel.cropping import with_rows
from shardwright.model.tensor_parallel.slicing import SplitAxis, WeightSlicer, shifted

_OBSTACLE = "all heads of its latent attention share one KV cache"


@dataclass(frozen=True)
class LatentAttention(Mixer):
    """Attention whose KV cache has, for each token, one latent and one rotated key that all heads share.

    Each head's keys and values are products of the latent, and are never computed. The keys' matrix is applied to the
    queries instead, and the values' matrix to the attended latents.
    """

    heads: int
    query_rank: int  # the size of the bottleneck that queries pass through, or 0
    latent_dim: int
    unrotated_dim: int  # of a head's query and key; the part that RoPE rotates follows it
    value_dim: int
    scale: float
    rope: Rope
    norm_epsilon: float  # of the norms on the bottleneck and on the latent

    query_latent_role: ClassVar[WeightRole] = WeightRole.MATRIX  # of the matrices that make queries and latents
    safetensors_names = {
        "attn_q": ("self_attn.q_proj",),
        "attn_q_a": ("self_attn.q_a_proj",),
        "attn_q_a_norm": ("self_attn.q_a_layernorm",),
        "attn_q_b": ("self_attn.q_b_proj",),
        "attn_kv_a_mqa": ("self_attn.kv_a_proj_with_mqa",),
        "attn_kv_a_norm": ("self_attn.kv_a_layernorm",),
        "attn_kv_b": ("self_attn.kv_b_proj",),
        "attn_output": ("self_attn.o_proj",),
    }

    @property
    def query_dim(self) -> int:
        return self.unrotated_dim + self.rope.dims

    @property
    def head_dim(self) -> int:
        """The size of a cell of the KV cache, and of a query as the attention kernel sees it."""
        return self.latent_dim + self.rope.dims

    @property
    def kv_cache_sizes(self) -> tuple[int, ...]:
        return (self.head_dim,)

    @property
    def state_heads(self) -> int:
        return 1

    def cache_type(self, precision: Precision) -> TensorType:
        """A block of quantized values must lie within the latent, or within the rotated key."""
        fills_blocks = self.latent_dim % Q8_0.block_values == self.rope.dims % Q8_0.block_values == 0
        return Q8_0 if precision is Precision.INT8 and fills_blocks else F16

    def check(self) -> None:
        """Its sizes do not depend on each other."""

    def working_values(self, hidden_size: int) -> int:
        per_head = self.query_dim + 3 * self.head_dim + self.value_dim
        return self.heads * per_head + 2 * self.query_rank + 4 * self.head_dim

    def pick_weights(self, picker: WeightPicker, hidden_size: int) -> None:
        query_size = self.heads * self.query_dim
        queries = {"attn_q_a": self.query_rank} if self.query_rank else {"attn_q": query_size}
        role = self.query_latent_role
        picker.matrices("query_latent", hidden_size, queries | {"attn_kv_a_mqa": self.head_dim}, role=role)
        if self.query_rank:
            picker.vector("query_norm", "attn_q_a_norm.weight", self.query_rank)
            picker.matrices("query_up", self.query_rank, {"attn_q_b": query_size}, role=role)
        picker.vector("latent_norm", "attn_kv_a_norm.weight", self.latent_dim)
        if picker.has("attn_k_b.weight"):
            picker.head_matrices("key_up", "attn_k_b", self.unrotated_dim, self.latent_dim, self.heads)
            picker.head_matrices("value_up", "attn_v_b", self.latent_dim, self.value_dim, self.heads)
            picker.ignore("attn_kv_b.weight")  # some GGUFs have both forms
        else:
            picker.matrices("kv_up", self.latent_dim, {"attn_kv_b": self.heads * (self.unrotated_dim + self.value_dim)})
            (fused,) = picker.weights.pop("kv_up")
            picker.weights |= self._split_by_head(fused)
        picker.matrices("out", self.heads * self.value_dim, {"attn_output": hidden_size})

    def _split_by_head(self, fused: Weight) -> ModuleWeights:
        """Take each head's two matrices out of the one that transformers saves, and transpose that of the keys."""
        (whole,) = fused.pieces
        if whole.read_kind.name not in FLOAT_TYPES:
            raise UnsupportedModelError(
                f"{whole.stored.name} is quantized and cannot be transposed; use a GGUF that a current llama.cpp "
                "converted, or the model's safetensors"
            )
        stride = self.unrotated_dim + self.value_dim
        keys, values = (
            with_rows([fused], [shifted(rows, head * stride) for head in range(self.heads)])[0].pieces
            for rows in (range(self.unrotated_dim), range(self.unrotated_dim, stride))
        )
        shape = (1, self.latent_dim, self.unrotated_dim)
        keys = tuple(replace(piece, shape=shape, transform=Transform.TRANSPOSE) for piece in keys)
        return {
            "key_up": (Weight(WeightRole.PER_HEAD, (self.unrotated_dim, self.latent_dim, self.heads), keys),),
            "value_up": (Weight(WeightRole.PER_HEAD, (self.latent_dim, self.value_dim, self.heads), values),),
        }

    def split_axis(self, weights: ModuleWeights) -> SplitAxis:
        return SplitAxis(1, ("query_up", "key_up", "value_up", "out"), obstacle=_OBSTACLE)

    def sliced(self, slicer: WeightSlicer, share: Share) -> Self:
        raise UnsupportedModelError(
            f"the model cannot be cut for tensor parallelism, because {_OBSTACLE}; "
            "set spec.parallelism.mode to Pipeline"
        )
