"""DeepSeek V4's attention, over a window of tokens and compressed entries: its sizes and its weights."""

from dataclasses import dataclass, replace
from typing import Self

from shardwright.api.slices import Share
from shardwright.errors import UnsupportedModelError
from shardwright.model.formats.picker import WeightPicker
from shardwright.model.layers.base import Mixer
from shardwright.model.layers.sparsity import Sparsity
from shardwright.model.rope import Rope
from shardwright.model.storage import ModuleWeights, WeightRole
from shardwright.model.tensor_parallel.slicing import SplitAxis, WeightSlicer

_OBSTACLE = "all heads of its compressed attention share one KV cache"


@dataclass(frozen=True)
class Compressor:
    """What makes one entry of each group of tokens: an average of their values, weighted by a softmax of their gates.

    Where entries overlap, a token has two sets of values and gates. The first is for the entry of the next group.
    """

    size: int  # of an entry
    ratio: int
    overlaps: bool

    @property
    def width(self) -> int:
        """How many values a token has, and as many gates."""
        return 2 * self.size if self.overlaps else self.size

    def pick_weights(self, picker: WeightPicker, hidden_size: int, name: str) -> None:
        rows = {f"{name}_kv": self.width, f"{name}_gate": self.width}
        picker.matrices(name, hidden_size, rows, role=WeightRole.SENSITIVE)
        picker.vector(f"{name}_position_bias", f"{name}_ape.weight", self.width, rows=self.ratio)
        picker.vector(f"{name}_norm", f"{name}_norm.weight", self.size)


@dataclass(frozen=True)
class EntryIndexer:
    """What picks each token's entries, by small keys that are compressed from the same groups."""

    heads: int
    picks: int
    keys: Compressor


@dataclass(frozen=True)
class CompressedAttention(Mixer):
    """Attention to the latest tokens and, with a compressor, to entries that sum up all tokens so far.

    All heads share one key, which is also the value. RoPE rotates its end, and is undone on what a head attended to.
    """

    heads: int
    head_dim: int
    query_rank: int  # the size of the bottleneck that queries pass through
    output_groups: int  # of neighbouring heads; each has its own matrix to a bottleneck
    output_rank: int  # of one group
    recent_tokens: int  # how many a token sees one by one, itself included
    rope: Rope
    compressor: Compressor | None = None
    indexer: EntryIndexer | None = None  # without one, a token sees every entry

    # The first of each is as DeepSeek publishes it.
    safetensors_names = {
        "attn_norm": ("attn_norm", "input_layernorm"),
        "ffn_norm": ("ffn_norm", "post_attention_layernorm"),
        "attn_q_a": ("attn.wq_a", "self_attn.q_a_proj"),
        "attn_q_a_norm": ("attn.q_norm", "self_attn.q_a_norm"),
        "attn_q_b": ("attn.wq_b", "self_attn.q_b_proj"),
        "attn_kv": ("attn.wkv", "self_attn.kv_proj"),
        "attn_kv_a_norm": ("attn.kv_norm", "attn.norm", "self_attn.kv_norm"),
        "attn_sinks.weight": ("attn.attn_sink", "self_attn.sinks"),
        "attn_output_a": ("attn.wo_a", "self_attn.o_a_proj"),
        "attn_output_b": ("attn.wo_b", "self_attn.o_b_proj"),
        "attn_compressor_kv": ("attn.compressor.wkv", "self_attn.compressor.kv_proj"),
        "attn_compressor_gate": ("attn.compressor.wgate", "self_attn.compressor.gate_proj"),
        "attn_compressor_ape.weight": ("attn.compressor.ape", "self_attn.compressor.position_bias"),
        "attn_compressor_norm": ("attn.compressor.norm", "self_attn.compressor.kv_norm"),
        "indexer_compressor_kv": ("attn.indexer.compressor.wkv", "self_attn.compressor.indexer.kv_proj"),
        "indexer_compressor_gate": ("attn.indexer.compressor.wgate", "self_attn.compressor.indexer.gate_proj"),
        "indexer_compressor_ape.weight": ("attn.indexer.compressor.ape", "self_attn.compressor.indexer.position_bias"),
        "indexer_compressor_norm": ("attn.indexer.compressor.norm", "self_attn.compressor.indexer.kv_norm"),
        "indexer.attn_q_b.weight": ("attn.indexer.wq_b.weight", "self_attn.compressor.indexer.q_b_proj.weight"),
        "indexer.proj.weight": (
            "attn.indexer.weights_proj.weight",
            "self_attn.compressor.indexer.scorer.weights_proj.weight",
        ),
    }

    @property
    def query_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def sparsity(self) -> Sparsity:
        sparsity = Sparsity(window=self.recent_tokens, head_dim=self.head_dim)
        if compressor := self.compressor:
            pooled = (2 * compressor.width,)
            sparsity = replace(sparsity, ratio=compressor.ratio, pooled=pooled, overlaps=compressor.overlaps)
        if indexer := self.indexer:
            both = (*sparsity.pooled, 2 * indexer.keys.width)
            sparsity = replace(sparsity, pooled=both, index_dim=indexer.keys.size, picks=indexer.picks)
        return sparsity

    @property
    def state_heads(self) -> int:
        return 1

    def check(self) -> None:
        self.sparsity.check()
        if self.query_size % self.output_groups:
            raise ValueError("o_groups must divide the heads into equal groups")
        if self.indexer and self.indexer.keys.size < self.rope.dims:
            raise ValueError(f"index_head_dim must be at least the {self.rope.dims} values that RoPE rotates")

    def working_values(self, hidden_size: int) -> int:
        index_queries = 2 * self.indexer.heads * self.indexer.keys.size if self.indexer else 0
        bottlenecks = 2 * (self.query_rank + self.head_dim + self.output_groups * self.output_rank)
        attending = self.sparsity.working_values(self.head_dim, self.query_size)
        return 2 * self.query_size + index_queries + bottlenecks + attending

    def pick_weights(self, picker: WeightPicker, hidden_size: int) -> None:
        picker.matrices("query_key", hidden_size, {"attn_q_a": self.query_rank, "attn_kv": self.head_dim})
        picker.vector("query_norm", "attn_q_a_norm.weight", self.query_rank)
        picker.matrices("query_up", self.query_rank, {"attn_q_b": self.query_size})
        picker.vector("key_norm", "attn_kv_a_norm.weight", self.head_dim)
        picker.vector("sinks", "attn_sinks.weight", self.heads)
        if self.compressor:
            self.compressor.pick_weights(picker, hidden_size, "attn_compressor")
        if indexer := self.indexer:
            indexer.keys.pick_weights(picker, hidden_size, "indexer_compressor")
            queries = {"indexer.attn_q_b": indexer.heads * indexer.keys.size}
            picker.matrices("index_queries", self.query_rank, queries, role=WeightRole.SENSITIVE)
            picker.matrices("index_weights", hidden_size, {"indexer.proj": indexer.heads}, role=WeightRole.GATE)
        groups, rank = self.output_groups, self.output_rank
        group_size = self.query_size // groups
        picker.matrices("group_out", group_size, {"attn_output_a": groups * rank}, role=WeightRole.PER_HEAD)
        (stacked,) = picker.weights["group_out"]  # files have the groups' matrices one below the other
        picker.weights["group_out"] = (replace(stacked, shape=(group_size, rank, groups)),)
        picker.matrices("out", groups * rank, {"attn_output_b": hidden_size})

    def split_axis(self, weights: ModuleWeights) -> SplitAxis:
        return SplitAxis(1, ("query_up", "group_out", "out"), obstacle=_OBSTACLE)

    def sliced(self, slicer: WeightSlicer, share: Share) -> Self:
        raise UnsupportedModelError(
            f"the model cannot be cut for tensor parallelism, because {_OBSTACLE}; "
            "set spec.parallelism.mode to Pipeline"
        )
