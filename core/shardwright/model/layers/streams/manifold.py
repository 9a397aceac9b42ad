"""Manifold-constrained hyper-connections (mHC), as DeepSeek V4 and GLM-5.3-Flash have them: their weights."""

from dataclasses import dataclass

from shardwright.model.formats.picker import WeightPicker
from shardwright.model.layers.streams.base import BlockName, HyperConnection
from shardwright.model.storage import WeightRole


@dataclass(frozen=True)
class ManifoldHyperConnection(HyperConnection):
    """Around each block, one projection of all streams gives three sets of weights for each token.

    `pre` sums the streams to the block's input, `post` spreads its output over them, and `comb` mixes the streams
    with each other. Sinkhorn's iteration makes each row and each column of `comb` add up to 1.
    """

    sinkhorn_iterations: int
    epsilon: float  # keeps `pre` and `comb` above zero
    learned_collapse: bool  # the last layer's streams are summed as by `pre`, or else averaged

    streams = 4  # ggml's kernels take no other number
    safetensors_names = {
        f"{gguf}_{part}.weight": (f"{published}_{part}", f"{module}{part}")
        for gguf, published, module in (
            ("hc_attn", "hc_attn", "attn_hc."),
            ("hc_ffn", "hc_ffn", "ffn_hc."),
            ("output_hc", "hc_head", "hc_head.hc_"),
        )
        for part in ("fn", "base", "scale")
    }

    @property
    def mix_size(self) -> int:
        """How many weights `pre`, `post` and `comb` have together."""
        return (2 + self.streams) * self.streams

    def pick_weights(self, picker: WeightPicker, hidden_size: int, block: BlockName) -> None:
        self._pick(picker, hidden_size, f"hc_{block}", self.mix_size, scales=3)

    def pick_collapse_weights(self, picker: WeightPicker, hidden_size: int) -> None:
        if self.learned_collapse:
            self._pick(picker, hidden_size, "output_hc", self.streams, scales=1)

    def working_values(self, hidden_size: int) -> int:
        """Beside the streams there is either their norm or their next value."""
        return 2 * self.streams * hidden_size + 2 * self.mix_size

    def _pick(self, picker: WeightPicker, hidden_size: int, name: str, mixes: int, scales: int) -> None:
        picker.matrices(name, self.streams * hidden_size, {f"{name}_fn": mixes}, role=WeightRole.GATE)
        picker.vector(f"{name}_base", f"{name}_base.weight", mixes)
        picker.vector(f"{name}_scale", f"{name}_scale.weight", scales)
