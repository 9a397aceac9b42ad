"""Latent attention over the tokens that an indexer picks, as GLM-5.3-Flash has it: its sizes and its weights."""

from dataclasses import dataclass

from shardwright.model.formats.picker import WeightPicker
from shardwright.model.layers.latent_attention import LatentAttention
from shardwright.model.layers.sparsity import Sparsity
from shardwright.model.storage import WeightRole

INDEX_NORM_EPSILON = 1e-6  # of the layer norm on each token's index key


@dataclass(frozen=True)
class IndexedLatentAttention(LatentAttention):
    """A group's index key is an average of its tokens' keys, weighted for each channel by learned gates.

    The indexer's queries come from the same bottleneck as those of the attention.
    """

    index_heads: int
    index_dim: int
    group_size: int
    budget: int  # how many tokens of complete groups a token attends to

    query_latent_role = WeightRole.SENSITIVE  # llama.cpp, too, keeps this model's at Q8_0 or above
    safetensors_names = {
        **LatentAttention.safetensors_names,
        "indexer.attn_q_b.weight": ("self_attn.indexer.wq_b.weight",),
        "indexer.attn_k.weight": ("self_attn.indexer.wk.weight",),
        "indexer.k_norm.weight": ("self_attn.indexer.k_norm.weight",),
        "indexer.k_norm.bias": ("self_attn.indexer.k_norm.bias",),
        "indexer.proj.weight": ("self_attn.indexer.weights_proj.weight",),
        "indexer_compressor_gate.weight": ("self_attn.indexer.index_kpool_compress_gate",),
        "indexer_compressor_ape.weight": ("self_attn.indexer.index_kpool_compress_ape",),
    }

    @property
    def sparsity(self) -> Sparsity:
        """A token contributes its key and its gates."""
        picks = self.budget // self.group_size
        return Sparsity(self.group_size, (2 * self.index_dim,), index_dim=self.index_dim, picks=picks)

    def check(self) -> None:
        if self.budget % self.group_size:
            raise ValueError("index_topk must be a multiple of index_kpool")
        self.sparsity.check()

    def working_values(self, hidden_size: int) -> int:
        sparse = self.sparsity.working_values(self.head_dim, self.heads * self.latent_dim)
        return super().working_values(hidden_size) + 2 * self.index_heads * self.index_dim + sparse

    def pick_weights(self, picker: WeightPicker, hidden_size: int) -> None:
        super().pick_weights(picker, hidden_size)
        size = self.index_dim
        small = {"indexer.attn_k": size, "indexer_compressor_gate": size, "indexer.proj": self.index_heads}
        picker.matrices("index_key_gate_weights", hidden_size, small, role=WeightRole.GATE)
        queries = {"indexer.attn_q_b": self.index_heads * size}
        picker.matrices("index_query", self.query_rank, queries, role=WeightRole.SENSITIVE)
        picker.vector("index_key_norm", "indexer.k_norm.weight", size)
        picker.vector("index_key_bias", "indexer.k_norm.bias", size)
        picker.vector("index_gate_bias", "indexer_compressor_ape.weight", size, rows=self.group_size)
