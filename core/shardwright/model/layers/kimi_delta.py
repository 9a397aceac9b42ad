"""Kimi delta attention (KDA), a Gated DeltaNet in which each channel decays at its own rate: its sizes and weights."""

from dataclasses import dataclass
from typing import Self

from shardwright.api.slices import Share
from shardwright.errors import UnsupportedModelError
from shardwright.model.formats.picker import WeightPicker
from shardwright.model.layers.gated_delta_net import GatedDeltaNet
from shardwright.model.storage import ModuleWeights, Weight, WeightRole
from shardwright.model.tensor_parallel.slicing import SplitAxis, WeightSlicer

# Its heads could be split, but no model has it without such layers.
_OBSTACLE = "all heads of its sparse attention share one KV cache"


@dataclass(frozen=True, kw_only=True)
class KimiDeltaAttention(GatedDeltaNet):
    """The decay and the output's gate each come through a bottleneck of one head's size."""

    lowest_log_decay: float  # a sigmoid keeps each token's log decay between this and 0

    safetensors_names = {
        **{f"attn_{part}": (f"self_attn.{part}_proj",) for part in "qkv"},
        **{f"ssm_conv1d_{part}": (f"self_attn.{part}_conv1d",) for part in "qkv"},
        **{f"ssm_{part}": (f"self_attn.{part}_proj", f"self_attn.forget_gate.{part}_proj") for part in ("f_a", "f_b")},
        **{f"ssm_{part}": (f"self_attn.{part}_proj",) for part in ("g_a", "g_b")},
        "ssm_conv1d": ("self_attn.conv1d",),
        "ssm_beta": ("self_attn.b_proj",),
        "ssm_norm": ("self_attn.o_norm",),
        "attn_output": ("self_attn.o_proj",),
        "ssm_a": ("self_attn.A_log", "self_attn.forget_gate.A_log"),
        "ssm_dt.bias": ("self_attn.dt_bias", "self_attn.forget_gate.dt_bias"),
    }

    @property
    def draft_input_sizes(self) -> tuple[int, ...]:
        """The convolution's channels, beta, and the decay's bottleneck."""
        return self.conv_channels, self.value_heads, self.head_dim

    def working_values(self, hidden_size: int) -> int:
        """It adds the decays, and the queries, keys and values once more if they differ in type."""
        return super().working_values(hidden_size) + self.value_size + self.conv_channels

    def pick_weights(self, picker: WeightPicker, hidden_size: int) -> None:
        size, heads = self.value_size, self.value_heads
        picker.matrices("qkv", hidden_size, {"attn_q": size, "attn_k": size, "attn_v": size}, fused="attn_qkv")
        small = {"ssm_beta": heads, "ssm_f_a": self.head_dim, "ssm_g_a": self.head_dim}
        picker.matrices("beta_alpha_gate", hidden_size, small, role=WeightRole.GATE)
        picker.matrices("alpha_up", self.head_dim, {"ssm_f_b": size}, role=WeightRole.GATE)
        picker.matrices("output_gate", self.head_dim, {"ssm_g_b": size}, role=WeightRole.GATE)
        self._pick_convolution(picker)
        picker.vector("dt_bias", "ssm_dt.bias", size)
        picker.vector("decay", "ssm_a", heads)
        picker.vector("value_norm", "ssm_norm.weight", self.head_dim)
        picker.matrices("out", size, {"attn_output": hidden_size})

    def _pick_convolution(self, picker: WeightPicker) -> None:
        """Published files have a kernel each for the queries, keys and values."""
        if picker.has("ssm_conv1d.weight"):
            picker.vector("conv_kernel", "ssm_conv1d.weight", self.conv_kernel_size, rows=self.conv_channels)
            return
        for part in "qkv":
            picker.vector(part, f"ssm_conv1d_{part}.weight", self.conv_kernel_size, rows=self.value_size)
        pieces = tuple(piece for part in "qkv" for piece in picker.weights.pop(part)[0].pieces)
        shape = (self.conv_kernel_size, self.conv_channels, 1)
        picker.weights["conv_kernel"] = (Weight(WeightRole.VECTOR, shape, pieces),)

    def split_axis(self, weights: ModuleWeights) -> SplitAxis:
        return SplitAxis(1, ("qkv", "alpha_up", "output_gate", "out"), obstacle=_OBSTACLE)

    def sliced(self, slicer: WeightSlicer, share: Share) -> Self:
        raise UnsupportedModelError(
            f"the model cannot be cut for tensor parallelism, because {_OBSTACLE}; "
            "set spec.parallelism.mode to Pipeline"
        )
