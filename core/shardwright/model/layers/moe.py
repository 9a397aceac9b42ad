"""Mixtures of experts: their sizes, their weights and their tensor-parallel split."""

from dataclasses import dataclass, replace
from typing import Self

from shardwright.api.slices import Share
from shardwright.api.spec import Precision
from shardwright.model.formats.picker import WeightPicker
from shardwright.model.layers.base import FeedForward
from shardwright.model.layers.mlp import Mlp
from shardwright.model.storage import ModuleWeights, Weight, WeightRole, total_sizes
from shardwright.model.tensor_parallel.slicing import SplitAxis, WeightSlicer, intermediate_units, scaled, shifted

_MAX_EXPERTS_PER_TOKEN = 64


@dataclass(frozen=True)
class MixtureOfExperts(FeedForward):
    """A sparse feed-forward block, whose router sends each token to a few of many MLPs.

    A tensor-parallel group splits every expert's intermediate size, so each rank has a part of all experts.
    """

    experts: int
    experts_per_token: int
    intermediate_size: int  # of one expert
    renormalize: bool = True  # the routing weights of the chosen experts add up to 1
    sigmoid_router: bool = False  # each expert has a score of its own, where a softmax has them compete
    sqrt_softplus_router: bool = False  # likewise, but a score has no upper bound
    hashed_tokens: int = 0  # if not 0, a table of so many token ids chooses the experts, and the router only weighs
    selection_bias: bool = False  # is added to the scores to choose the experts, but not to weigh them
    routed_scale: float = 1.0  # multiplies the routing weights
    groups: int = 1  # of neighbouring experts; a group's score is the sum of its best two
    groups_per_token: int = 1  # a token's experts all come from its best so many groups
    bias: bool = False
    swiglu_clamp: tuple[float, float] | None = None  # the alpha and the limit of gpt-oss's activation
    swiglu_limit: float | None = None  # of the routed experts, as in Mlp
    interleaved: bool = False  # gate rows and up rows alternate
    shared_expert: Mlp | None = None  # one more that every token uses
    shared_expert_gate: bool = False  # a sigmoid of the input weighs its output
    squared_relu: bool = False  # an expert has no gate, as in Mlp
    latent_size: int | None = None  # the routed experts work on a projection of the hidden state to this size

    safetensors_names = {
        "ffn_gate_inp": ("mlp.gate", "mlp.router", "router.proj", "block_sparse_moe.gate", "mixer.gate", "ffn.gate"),
        "ffn_gate_tid2eid.weight": ("ffn.gate.tid2eid", "mlp.gate.tid2eid"),
        "exp_probs_b.bias": (
            "mlp.gate.e_score_correction_bias",
            "mlp.e_score_correction_bias",
            "block_sparse_moe.e_score_correction_bias",
            "mixer.gate.e_score_correction_bias",
            "ffn.gate.bias",
        ),
        "exp_probs_b_vl.bias": ("ffn.gate.bias_vl",),
        "ffn_gate_exps.weight": (
            "mlp.experts.0.gate_proj.weight",
            "experts.0.gate_proj.weight",
            "block_sparse_moe.experts.0.w1.weight",
            "ffn.experts.0.w1.weight",
        ),
        "ffn_up_exps.weight": (
            "mlp.experts.0.up_proj.weight",
            "experts.0.up_proj.weight",
            "block_sparse_moe.experts.0.w3.weight",
            "ffn.experts.0.w3.weight",
            "mixer.experts.0.up_proj.weight",
            "mixer.experts.up_proj",
        ),
        "ffn_gate_up_exps.weight": (
            "mlp.experts.gate_up_proj",
            "experts.gate_up_proj",
            "mlp.experts.gate_up_proj_blocks",
        ),
        "ffn_gate_up_exps.bias": ("mlp.experts.gate_up_proj_bias",),
        "ffn_down_exps.weight": (
            "mlp.experts.down_proj",
            "experts.down_proj",
            "mlp.experts.down_proj_blocks",
            "mlp.experts.0.down_proj.weight",
            "experts.0.down_proj.weight",
            "block_sparse_moe.experts.0.w2.weight",
            "ffn.experts.0.w2.weight",
            "mixer.experts.0.down_proj.weight",
            "mixer.experts.down_proj",
        ),
        "ffn_down_exps.bias": ("mlp.experts.down_proj_bias",),
        "ffn_gate_inp_shexp": ("mlp.shared_expert_gate",),
        "ffn_gate_shexp": ("mlp.shared_expert.gate_proj", "mlp.shared_experts.gate_proj", "ffn.shared_experts.w1"),
        "ffn_up_shexp": (
            "mlp.shared_expert.up_proj",
            "mlp.shared_experts.up_proj",
            "mixer.shared_experts.up_proj",
            "ffn.shared_experts.w3",
        ),
        "ffn_down_shexp": (
            "mlp.shared_expert.down_proj",
            "mlp.shared_experts.down_proj",
            "mixer.shared_experts.down_proj",
            "ffn.shared_experts.w2",
        ),
        "ffn_latent_down": ("mixer.fc1_latent_proj",),
        "ffn_latent_up": ("mixer.fc2_latent_proj",),
    }

    @property
    def reads_token_ids(self) -> bool:
        return self.hashed_tokens > 0

    def expert_width(self, hidden_size: int) -> int:
        """Return the size of a routed expert's input and output."""
        return self.latent_size or hidden_size

    def check(self) -> None:
        if self.experts_per_token > min(self.experts, _MAX_EXPERTS_PER_TOKEN):
            raise ValueError(f"a token cannot use more experts than there are, nor more than {_MAX_EXPERTS_PER_TOKEN}")
        if self.experts % self.groups or self.groups > max(self.experts // 2, 1):
            raise ValueError("n_group must divide the experts into equal groups of two or more")
        if not self.experts_per_token <= self.groups_per_token * (self.experts // self.groups) <= self.experts:
            raise ValueError("topk_group must be at most n_group, and leave a token as many experts as it uses")

    def working_values(self, hidden_size: int) -> int:
        intermediate_copies = 5 if self.interleaved else 3  # interleaved rows are first copied apart
        per_expert = intermediate_copies * self.intermediate_size + self.expert_width(hidden_size)
        shared = self.shared_expert.working_values(hidden_size) if self.shared_expert else 0
        return 4 * self.experts + self.experts_per_token * per_expert + shared + 2 * hidden_size

    def routed_experts(self, weights: ModuleWeights) -> tuple[Weight, ...]:
        names = ("experts_gate_up", "experts_gate_up.bias", "experts_down", "experts_down.bias")
        return tuple(weight for name in names for weight in weights[name])

    def idle_bytes(self, weights: ModuleWeights) -> dict[Precision, int]:
        all_experts = total_sizes(weights["experts_gate_up"] + weights["experts_down"])
        idle_experts = self.experts - self.experts_per_token
        return {precision: size // self.experts * idle_experts for precision, size in all_experts.items()}

    def pick_weights(self, picker: WeightPicker, hidden_size: int) -> None:
        size, bias, experts = self.intermediate_size, self.bias, self.experts
        picker.matrices("router", hidden_size, {"ffn_gate_inp": experts}, bias=bias, role=WeightRole.GATE)
        if self.selection_bias:
            picker.vector("selection_bias", "exp_probs_b.bias", experts)
        if self.hashed_tokens:
            picker.integers("token_experts", "ffn_gate_tid2eid.weight", self.experts_per_token, self.hashed_tokens)
            picker.ignore("exp_probs_b.bias")
        picker.ignore("exp_probs_b_vl.bias")  # for the tokens of images
        rows = {"ffn_gate_up_exps": 2 * size} if self.interleaved else {"ffn_gate_exps": size, "ffn_up_exps": size}
        if self.squared_relu:
            del rows["ffn_gate_exps"]
        width = self.expert_width(hidden_size)
        if self.latent_size:
            picker.matrices("latent_down", hidden_size, {"ffn_latent_down": width})
            picker.matrices("latent_up", width, {"ffn_latent_up": hidden_size})
        picker.matrices("experts_gate_up", width, rows, fused="ffn_gate_up_exps", bias=bias, experts=experts)
        picker.matrices("experts_down", size, {"ffn_down_exps": width}, bias=bias, experts=experts)
        if self.shared_expert_gate:
            picker.matrices("shared_expert_gate", hidden_size, {"ffn_gate_inp_shexp": 1}, role=WeightRole.GATE)
        if self.shared_expert:
            shared_size = self.shared_expert.intermediate_size
            gate = {} if self.shared_expert.squared_relu else {"ffn_gate_shexp": shared_size}
            picker.matrices("gate_up", hidden_size, gate | {"ffn_up_shexp": shared_size})
            picker.matrices("down", shared_size, {"ffn_down_shexp": hidden_size})

    def split_axes(self, weights: ModuleWeights) -> list[SplitAxis]:
        shared = self.shared_expert.split_axes(weights) if self.shared_expert else []
        return [*shared, _routed_axis(weights)]

    def sliced(self, slicer: WeightSlicer, share: Share) -> Self:
        span = _routed_axis(slicer.weights).span(share, self.intermediate_size)
        rows = [scaled(span, 2)] if self.interleaved else [span, shifted(span, self.intermediate_size)]
        slicer.keep_outputs("experts_gate_up", rows)
        slicer.keep_inputs("experts_down", [span])
        shared_expert = self.shared_expert.sliced(slicer, share) if self.shared_expert else None
        return replace(self, intermediate_size=len(span), shared_expert=shared_expert)


def _routed_axis(weights: ModuleWeights) -> SplitAxis:
    (down,) = weights["experts_down"]
    return SplitAxis(intermediate_units(down), ("experts_gate_up", "experts_gate_up.bias", "experts_down"))


@dataclass(frozen=True)
class MlpBesideExperts(FeedForward):
    """Gemma 4's feed-forward block: an MLP and a mixture of experts side by side, each between norms of its own."""

    mlp: Mlp
    moe: MixtureOfExperts

    all_reduces = 2  # each half's output is normalized before the two are added
    safetensors_names = {
        **Mlp.safetensors_names,
        **MixtureOfExperts.safetensors_names,
        "post_ffw_norm_1": ("post_feedforward_layernorm_1",),
        "post_ffw_norm_2": ("post_feedforward_layernorm_2",),
        "pre_ffw_norm_2": ("pre_feedforward_layernorm_2",),
        "ffn_gate_inp.scale": ("router.scale",),
        "ffn_down_exps.scale": ("router.per_expert_scale",),
    }

    def check(self) -> None:
        self.moe.check()

    def working_values(self, hidden_size: int) -> int:
        return self.mlp.working_values(hidden_size) + self.moe.working_values(hidden_size)

    def routed_experts(self, weights: ModuleWeights) -> tuple[Weight, ...]:
        return self.moe.routed_experts(weights)

    def idle_bytes(self, weights: ModuleWeights) -> dict[Precision, int]:
        return self.moe.idle_bytes(weights)

    def pick_weights(self, picker: WeightPicker, hidden_size: int) -> None:
        self.mlp.pick_weights(picker, hidden_size)
        self.moe.pick_weights(picker, hidden_size)
        picker.vector("mlp_out_norm", "post_ffw_norm_1.weight", hidden_size)
        picker.vector("experts_norm", "pre_ffw_norm_2.weight", hidden_size)
        picker.vector("experts_out_norm", "post_ffw_norm_2.weight", hidden_size)
        picker.vector("router_norm", "ffn_gate_inp.scale", hidden_size)
        picker.vector("expert_scales", "ffn_down_exps.scale", 1, rows=self.moe.experts)

    def split_axes(self, weights: ModuleWeights) -> list[SplitAxis]:
        return self.mlp.split_axes(weights) + self.moe.split_axes(weights)

    def sliced(self, slicer: WeightSlicer, share: Share) -> Self:
        return replace(self, mlp=self.mlp.sliced(slicer, share), moe=self.moe.sliced(slicer, share))
