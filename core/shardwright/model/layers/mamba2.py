"""Mamba-2, a recurrent mixer: its sizes, its weights and its tensor-parallel split."""

import math
from dataclasses import dataclass, replace
from typing import Self

from shardwright.api.slices import Share
from shardwright.model.formats.picker import WeightPicker
from shardwright.model.layers.base import SMALLEST_STEP_TOKENS, Mixer
from shardwright.model.storage import ModuleWeights
from shardwright.model.tensor_parallel.slicing import SplitAxis, WeightSlicer, head_units, scaled, shifted


@dataclass(frozen=True)
class Mamba2(Mixer):
    """A selective state-space model: a short convolution, a scan over the tokens, and a gated norm.

    The heads of a group share the vectors that write and read their state (B and C), and are normalized together.
    """

    heads: int
    head_dim: int
    groups: int
    state_size: int  # for each value of a head
    conv_kernel_size: int
    conv_bias: bool = True

    safetensors_names = {
        "ssm_in": ("mixer.in_proj",),
        "ssm_conv1d": ("mixer.conv1d",),
        "ssm_norm": ("mixer.norm",),
        "ssm_out": ("mixer.out_proj",),
        "ssm_a": ("mixer.A_log",),
        "ssm_d": ("mixer.D",),
        "ssm_dt.bias": ("mixer.dt_bias",),
    }

    @property
    def inner_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def group_size(self) -> int:
        return self.inner_size // self.groups

    @property
    def conv_channels(self) -> int:
        """The heads' inputs, B and C, side by side."""
        return self.inner_size + 2 * self.groups * self.state_size

    @property
    def state_sizes(self) -> tuple[int, int]:
        """The convolution's last inputs, and the scan's matrix for each head."""
        return (self.conv_kernel_size - 1) * self.conv_channels, self.inner_size * self.state_size

    @property
    def draft_input_sizes(self) -> tuple[int, ...]:
        """The convolution's channels, and the time steps."""
        return self.conv_channels, self.heads

    @property
    def state_heads(self) -> int:
        return self.groups

    def check(self) -> None:
        if self.heads % self.groups:
            raise ValueError("mamba_num_heads must be a multiple of n_groups")

    def working_values(self, hidden_size: int) -> int:
        # The scan's result holds the new state, which is as large as state_size tokens' values.
        state_copies = math.ceil(self.state_size / SMALLEST_STEP_TOKENS)
        return 3 * self.conv_channels + (4 + state_copies) * self.inner_size + 3 * self.heads

    def pick_weights(self, picker: WeightPicker, hidden_size: int) -> None:
        # Its outputs are the gate, the convolution's channels, and each head's time step.
        picker.matrices("in", hidden_size, {"ssm_in": self.inner_size + self.conv_channels + self.heads})
        picker.vector("conv_kernel", "ssm_conv1d.weight", self.conv_kernel_size, rows=self.conv_channels)
        if self.conv_bias:
            picker.vector("conv_kernel.bias", "ssm_conv1d.bias", self.conv_channels)
        picker.vector("dt_bias", "ssm_dt.bias", self.heads)
        picker.vector("decay", "ssm_a", self.heads)
        picker.vector("skip", "ssm_d", self.heads)
        picker.grouped_vector("group_norm", "ssm_norm.weight", self.groups, self.group_size)
        picker.matrices("out", self.inner_size, {"ssm_out": hidden_size})

    def split_axis(self, weights: ModuleWeights) -> SplitAxis:
        (out,) = weights["out"]
        names = ("in", "conv_kernel", "conv_kernel.bias", "dt_bias", "decay", "skip", "group_norm", "out")
        return SplitAxis(head_units(out, self.groups, self.group_size), names)

    def sliced(self, slicer: WeightSlicer, share: Share) -> Self:
        groups = self.split_axis(slicer.weights).span(share, self.groups)
        heads = scaled(groups, self.heads // self.groups)
        inner = scaled(heads, self.head_dim)
        writes = shifted(scaled(groups, self.state_size), self.inner_size)
        channels = [inner, writes, shifted(writes, self.groups * self.state_size)]
        time_steps = shifted(heads, self.inner_size + self.conv_channels)
        slicer.keep_outputs("in", [inner, *(shifted(span, self.inner_size) for span in channels), time_steps])
        slicer.keep_outputs("conv_kernel", channels)
        for name in ("dt_bias", "decay", "skip"):
            slicer.keep_values(name, [heads])
        slicer.keep_values("group_norm", [inner])
        slicer.keep_inputs("out", [inner])
        return replace(self, heads=len(heads), groups=len(groups))
