"""Gated DeltaNet, a recurrent mixer: its sizes, its weights and its tensor-parallel split."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import ClassVar, Self

from shardwright.api.slices import Share
from shardwright.model.formats.picker import WeightPicker
from shardwright.model.layers.base import SMALLEST_STEP_TOKENS, Mixer, SafetensorsNames
from shardwright.model.storage import ModuleWeights, WeightRole
from shardwright.model.tensor_parallel.cropping import with_rows_reordered
from shardwright.model.tensor_parallel.slicing import SplitAxis, WeightSlicer, head_units, scaled, shifted


@dataclass(frozen=True)
class GatedDeltaNet(Mixer):
    """Linear attention: a short convolution over the queries, keys and values, and then the gated delta rule."""

    key_heads: int
    value_heads: int
    head_dim: int
    conv_kernel_size: int
    tiled: bool  # value heads cycle through the key heads; otherwise neighbours share one
    sigmoid_gate: bool = False  # on its output, in place of SiLU

    safetensors_names: ClassVar[SafetensorsNames] = {
        "attn_qkv": ("linear_attn.in_proj_qkv",),
        "attn_gate": ("linear_attn.in_proj_z",),
        "ssm_beta": ("linear_attn.in_proj_b",),
        "ssm_alpha": ("linear_attn.in_proj_a",),
        "ssm_in": ("linear_attn.in_proj_qkvz",),
        "ssm_ba": ("linear_attn.in_proj_ba",),
        "ssm_conv1d": ("linear_attn.conv1d",),
        "ssm_norm": ("linear_attn.norm",),
        "ssm_out": ("linear_attn.out_proj",),
        "ssm_a": ("linear_attn.A_log",),
        "ssm_dt.bias": ("linear_attn.dt_bias",),
    }

    @property
    def key_size(self) -> int:
        return self.key_heads * self.head_dim

    @property
    def value_size(self) -> int:
        return self.value_heads * self.head_dim

    @property
    def conv_channels(self) -> int:
        """The queries, keys and values, side by side."""
        return 2 * self.key_size + self.value_size

    @property
    def state_sizes(self) -> tuple[int, int]:
        """The convolution's last inputs, and the delta rule's matrix for each value head."""
        return (self.conv_kernel_size - 1) * self.conv_channels, self.value_size * self.head_dim

    @property
    def draft_input_sizes(self) -> tuple[int, ...]:
        """The convolution's channels, beta and alpha."""
        return self.conv_channels, self.value_heads, self.value_heads

    @property
    def state_heads(self) -> int:
        return self.key_heads

    def check(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")

    def working_values(self, hidden_size: int) -> int:
        # The state is there twice during a step. It is as large as head_dim tokens' values, a step's worth or so.
        state_copies = 2 * math.ceil(self.head_dim / SMALLEST_STEP_TOKENS)
        return 3 * self.conv_channels + (5 + state_copies) * self.value_size

    def pick_weights(self, picker: WeightPicker, hidden_size: int) -> None:
        if picker.has("ssm_in.weight"):
            picker.matrices("qkv_gate", hidden_size, {"ssm_in": self.conv_channels + self.value_size})
            self._ungroup(picker.weights, "qkv_gate", (self.key_size, self.key_size, self.value_size, self.value_size))
        else:
            qkv_gate = {"attn_qkv": self.conv_channels, "attn_gate": self.value_size}
            picker.matrices("qkv_gate", hidden_size, qkv_gate, fused="attn_qkv_gate")
        if picker.has("ssm_ba.weight"):
            picker.matrices("beta_alpha", hidden_size, {"ssm_ba": 2 * self.value_heads}, role=WeightRole.GATE)
            self._ungroup(picker.weights, "beta_alpha", (self.value_heads, self.value_heads))
        else:
            beta_alpha = {"ssm_beta": self.value_heads, "ssm_alpha": self.value_heads}
            picker.matrices("beta_alpha", hidden_size, beta_alpha, fused="ssm_beta_alpha", role=WeightRole.GATE)
        picker.vector("conv_kernel", "ssm_conv1d.weight", self.conv_kernel_size, rows=self.conv_channels)
        picker.vector("dt_bias", "ssm_dt.bias", self.value_heads)
        picker.vector("decay", "ssm_a", self.value_heads)
        picker.vector("value_norm", "ssm_norm.weight", self.head_dim)
        picker.matrices("out", self.value_size, {"ssm_out": hidden_size})

    def _ungroup(self, weights: ModuleWeights, name: str, part_sizes: tuple[int, ...]) -> None:
        """Put the parts of a fused matrix one after another. Qwen3-Next stores a share of each for every key head."""
        edges = list(accumulate((size // self.key_heads for size in part_sizes), initial=0))
        rows_per_head = edges[-1]
        spans = [
            shifted(range(start, end), head * rows_per_head)
            for start, end in pairwise(edges)
            for head in range(self.key_heads)
        ]
        weights[name] = tuple(with_rows_reordered(weight, spans) for weight in weights[name])

    def split_axis(self, weights: ModuleWeights) -> SplitAxis:
        (out,) = weights["out"]
        # When tiled, the value heads of one key head lie apart, so each must fill whole blocks by itself.
        adjacent_columns = self.head_dim if self.tiled else self.value_size // self.key_heads
        units = head_units(out, self.key_heads, adjacent_columns)
        return SplitAxis(units, ("qkv_gate", "beta_alpha", "conv_kernel", "dt_bias", "decay", "out"))

    def sliced(self, slicer: WeightSlicer, share: Share) -> Self:
        key_heads = self.split_axis(slicer.weights).span(share, self.key_heads)
        values_per_key = self.value_heads // self.key_heads
        if self.tiled:
            value_heads = [shifted(key_heads, cycle * self.key_heads) for cycle in range(values_per_key)]
        else:
            value_heads = [scaled(key_heads, values_per_key)]
        queries = scaled(key_heads, self.head_dim)
        values = [scaled(span, self.head_dim) for span in value_heads]
        channels = [queries, shifted(queries, self.key_size), *(shifted(span, 2 * self.key_size) for span in values)]
        gate_rows = [shifted(span, self.conv_channels) for span in values]
        alpha_rows = [shifted(span, self.value_heads) for span in value_heads]
        slicer.keep_outputs("qkv_gate", channels + gate_rows)
        slicer.keep_outputs("beta_alpha", value_heads + alpha_rows)
        slicer.keep_outputs("conv_kernel", channels)
        slicer.keep_values("dt_bias", value_heads)
        slicer.keep_values("decay", value_heads)
        slicer.keep_inputs("out", values)
        return replace(self, key_heads=len(key_heads), value_heads=len(key_heads) * values_per_key)
