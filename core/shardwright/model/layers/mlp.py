"""The MLP: its size, its weights and its tensor-parallel split."""

from dataclasses import dataclass, replace
from typing import Self

from shardwright.api.slices import Share
from shardwright.model.formats.picker import WeightPicker
from shardwright.model.layers.base import FeedForward
from shardwright.model.storage import ModuleWeights
from shardwright.model.tensor_parallel.slicing import SplitAxis, WeightSlicer, intermediate_units, shifted


@dataclass(frozen=True)
class Mlp(FeedForward):
    """A dense feed-forward block, which computes down(activation(gate(x)) * up(x))."""

    intermediate_size: int
    bias: bool = False
    squared_relu: bool = False  # it has no gate, and computes down(relu(up(x))²)
    swiglu_limit: float | None = None  # gate(x) is at most this, and up(x) within it on both sides

    safetensors_names = {
        "ffn_gate": ("mlp.gate_proj",),
        "ffn_up": ("mlp.up_proj", "mlp.gate_up_proj", "mixer.up_proj"),
        "ffn_down": ("mlp.down_proj", "mixer.down_proj"),
    }

    def check(self) -> None:
        """An MLP may have any size."""

    def working_values(self, hidden_size: int) -> int:
        return 3 * self.intermediate_size

    def pick_weights(self, picker: WeightPicker, hidden_size: int) -> None:
        size = self.intermediate_size
        rows = {"ffn_up": size} if self.squared_relu else {"ffn_gate": size, "ffn_up": size}
        picker.matrices("gate_up", hidden_size, rows, fused="ffn_up", bias=self.bias)
        picker.matrices("down", size, {"ffn_down": hidden_size}, bias=self.bias)

    def split_axes(self, weights: ModuleWeights) -> list[SplitAxis]:
        (down,) = weights["down"]
        return [SplitAxis(intermediate_units(down), ("gate_up", "gate_up.bias", "down"))]

    def sliced(self, slicer: WeightSlicer, share: Share) -> Self:
        (axis,) = self.split_axes(slicer.weights)
        span = axis.span(share, self.intermediate_size)
        # Without a gate, the second span is beyond the last row and takes nothing.
        slicer.keep_outputs("gate_up", [span, shifted(span, self.intermediate_size)])
        slicer.keep_inputs("down", [span])
        return replace(self, intermediate_size=len(span))
