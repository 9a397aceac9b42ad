"""Qwen's sparse attention (QSA): grouped-query attention over the groups of tokens that an indexer picks."""

from dataclasses import dataclass
from typing import Self

from shardwright.api.slices import Share
from shardwright.api.spec import Precision
from shardwright.model.formats.picker import WeightPicker
from shardwright.model.layers.attention import Attention
from shardwright.model.layers.base import Mixer
from shardwright.model.layers.sparsity import Sparsity
from shardwright.model.storage import ModuleWeights, TensorType, WeightRole
from shardwright.model.tensor_parallel.slicing import SplitAxis, WeightSlicer


@dataclass(frozen=True)
class IndexedAttention(Mixer):
    """Attention with an indexer, whose key for a group is the mean of its tokens', normalized and then rotated."""

    attention: Attention
    index_heads: int
    index_dim: int
    group_size: int
    picks: int  # groups for each token

    safetensors_names = {
        **Attention.safetensors_names,
        "indexer.qk_proj.weight": ("self_attn.indexer.index_qk_proj.weight",),
        "indexer.q_norm.weight": ("self_attn.indexer.q_layernorm.weight",),
        "indexer.k_norm.weight": ("self_attn.indexer.k_layernorm.weight",),
    }

    @property
    def sparsity(self) -> Sparsity:
        return Sparsity(self.group_size, pooled=(self.index_dim,), index_dim=self.index_dim, picks=self.picks)

    @property
    def kv_cache_sizes(self) -> tuple[int, ...]:
        return self.attention.kv_cache_sizes

    @property
    def state_heads(self) -> int:
        return 1

    def cache_type(self, precision: Precision) -> TensorType:
        return self.attention.cache_type(precision)

    def check(self) -> None:
        self.attention.check()
        self.sparsity.check()
        if self.attention.rope.dims > self.index_dim:
            raise ValueError(f"indexer_head_dim must be at least the {self.attention.rope.dims} values that RoPE turns")

    def working_values(self, hidden_size: int) -> int:
        attention = self.attention
        sparse = self.sparsity.working_values(sum(self.kv_cache_sizes), attention.query_size)
        return attention.working_values(hidden_size) + 3 * (self.index_heads + 1) * self.index_dim + sparse

    def pick_weights(self, picker: WeightPicker, hidden_size: int) -> None:
        self.attention.pick_weights(picker, hidden_size)
        rows = {"indexer.q_proj": self.index_heads * self.index_dim, "indexer.k_proj": self.index_dim}
        picker.matrices("index_qk", hidden_size, rows, fused="indexer.qk_proj", role=WeightRole.GATE)
        picker.vector("index_query_norm", "indexer.q_norm.weight", self.index_dim)
        picker.vector("index_key_norm", "indexer.k_norm.weight", self.index_dim)

    def split_axis(self, weights: ModuleWeights) -> SplitAxis:
        return SplitAxis(1, (), obstacle="all heads of its sparse attention share one indexer")

    def sliced(self, slicer: WeightSlicer, share: Share) -> Self:
        return self
