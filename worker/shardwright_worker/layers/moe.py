"""The graphs of mixtures of experts."""

from functools import reduce

import numpy as np
from numpy.typing import NDArray

from shardwright.model.blueprint import Blueprint
from shardwright.model.layers.moe import MixtureOfExperts, MlpBesideExperts
from shardwright.model.storage import F32, I32
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.base import FeedForwardModule
from shardwright_worker.layers.builder import ModuleBuilder, Projection
from shardwright_worker.layers.mlp import build_mlp, limited_glu

_MIN_WEIGHT_SUM = 2**-14  # the fused router has a floor here; the likeliest expert alone is far above it
_MIN_SCORE_SUM = 1e-20  # other scores need not add up to anything, so this is only against a division by zero
_NEVER_CHOSEN = -1e30


class MoeModule(FeedForwardModule):
    """A mixture of experts, with or without a shared expert."""

    moe: MixtureOfExperts

    def __init__(self, moe: MixtureOfExperts) -> None:
        self.moe = moe
        self.extra_tensors = _extra_tensors(moe)

    def build(self, builder: ModuleBuilder, x: Tensor) -> Tensor:
        graph = builder.graph
        normed = builder.input_norm("ffn_norm", x)
        expert_ids, routing_weights = _route(builder, self.moe, normed)
        latent = builder.project("latent_down", normed).whole() if self.moe.latent_size else normed
        output = _run_experts(builder, self.moe, latent, expert_ids, routing_weights)
        if self.moe.latent_size:
            output = builder.project("latent_up", output).whole()
        if self.moe.shared_expert:
            shared = build_mlp(builder, self.moe.shared_expert, normed)
            if self.moe.shared_expert_gate:
                shared = graph.mul(shared, graph.sigmoid(builder.project("shared_expert_gate", normed).whole()))
            output = graph.add(output, shared)
        return builder.all_reduce(output)


class MlpBesideExpertsModule(FeedForwardModule):
    """Gemma 4's MLP and mixture of experts, side by side."""

    moe: MixtureOfExperts

    def __init__(self, both: MlpBesideExperts) -> None:
        self._mlp = both.mlp
        self.moe = both.moe
        self.extra_tensors = _extra_tensors(both.moe)

    def build(self, builder: ModuleBuilder, x: Tensor) -> Tensor:
        graph, moe = builder.graph, self.moe
        dense = builder.all_reduce(build_mlp(builder, self._mlp, builder.norm("ffn_norm", x)))
        router_input = graph.scale(builder.norm("router_norm", x), builder.model.hidden_size**-0.5)
        expert_ids, routing_weights = _route(builder, moe, router_input)
        all_scales = graph.repeat(builder.vector("expert_scales"), 1, moe.experts, builder.tokens)
        routing_weights = graph.build_forward_expand(graph.mul(routing_weights, graph.get_rows(all_scales, expert_ids)))
        routed = _run_experts(builder, moe, builder.norm("experts_norm", x), expert_ids, routing_weights)
        routed = builder.all_reduce(routed)
        return graph.add(builder.norm("mlp_out_norm", dense), builder.norm("experts_out_norm", routed))


def _extra_tensors(moe: MixtureOfExperts) -> int:
    return 64 + 2 * moe.experts_per_token + (16 if moe.groups > 1 else 0)


def _route(builder: ModuleBuilder, moe: MixtureOfExperts, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their weights. GPUs fuse just these nodes, in this order, into one kernel."""
    graph, tokens, top_k = builder.graph, builder.tokens, moe.experts_per_token
    logits = builder.project("router", x).whole()
    if moe.sqrt_softplus_router:
        scores, least_sum = graph.sqrt(graph.softplus(logits)), _MIN_SCORE_SUM
    elif moe.sigmoid_router:
        scores, least_sum = graph.sigmoid(logits), _MIN_SCORE_SUM
    else:
        scores, least_sum = graph.soft_max(logits), _MIN_WEIGHT_SUM
    expert_ids = _hashed_experts(builder, moe) if moe.hashed_tokens else _best_experts(builder, moe, scores)
    weights = graph.get_rows(graph.reshape(scores, 1, moe.experts, tokens), expert_ids)
    if moe.renormalize:
        weights = graph.reshape(weights, top_k, tokens)
        totals = graph.clamp(graph.sum_rows(weights), low=least_sum)
        weights = graph.reshape(graph.div(weights, totals), 1, top_k, tokens)
    if moe.routed_scale != 1:
        weights = graph.scale(weights, moe.routed_scale)
    return expert_ids, graph.build_forward_expand(weights)


def _best_experts(builder: ModuleBuilder, moe: MixtureOfExperts, scores: Tensor) -> Tensor:
    ranked = builder.graph.add(scores, builder.vector("selection_bias")) if moe.selection_bias else scores
    if moe.groups_per_token < moe.groups:
        ranked = _keep_best_groups(builder, moe, ranked)
    return builder.graph.argsort_top_k(ranked, moe.experts_per_token)


def _hashed_experts(builder: ModuleBuilder, moe: MixtureOfExperts) -> Tensor:
    """Look up each token's experts. They are clamped, since a damaged table would have ggml read beyond the last."""
    assert builder.token_ids is not None
    graph = builder.graph
    listed = graph.get_rows(builder.vector("token_experts"), builder.token_ids)
    return graph.cast(graph.clamp(listed, 0, moe.experts - 1), I32)


def _keep_best_groups(builder: ModuleBuilder, moe: MixtureOfExperts, scores: Tensor) -> Tensor:
    """Return the scores, with the lowest possible for all experts outside each token's best groups."""
    graph, tokens, size = builder.graph, builder.tokens, moe.experts // moe.groups
    by_group = graph.reshape(scores, size, moe.groups, tokens)
    best_two = graph.get_rows(graph.reshape(scores, 1, size, moe.groups, tokens), graph.argsort_top_k(by_group, 2))
    group_scores = graph.sum_rows(graph.reshape(best_two, 2, moe.groups, tokens))
    best_groups = graph.argsort_top_k(graph.reshape(group_scores, moe.groups, tokens), moe.groups_per_token)
    kept = graph.get_rows(by_group, best_groups)
    masked = graph.set_rows(graph.scale_bias(by_group, 0, _NEVER_CHOSEN), kept, best_groups)
    return graph.reshape(masked, moe.experts, tokens)


def _run_experts(
    builder: ModuleBuilder, moe: MixtureOfExperts, x: Tensor, expert_ids: Tensor, routing_weights: Tensor
) -> Tensor:
    """Return the weighted sum of the outputs of each token's experts, wherever those are computed."""
    if not builder.cpu_experts:
        return build_experts(builder, moe, x, expert_ids, routing_weights)
    # One copy takes all that the CPU needs, and it writes its result over `x`. Since the pause depends on the inputs
    # and the result on the pause, a back end that reorders nodes keeps them on the right sides of it.
    graph, tokens = builder.graph, builder.tokens
    width, choices = moe.expert_width(builder.model.hidden_size), moe.experts_per_token * tokens
    routing = graph.concat(graph.reshape(routing_weights, choices), graph.reshape(graph.cast(expert_ids, F32), choices))
    packed = graph.pause_at(graph.concat(graph.reshape(x, width * tokens), routing), builder.cpu_experts)
    return graph.view(packed, (width, tokens, 1), (width, width * tokens))


def packed_size(model: Blueprint, moe: MixtureOfExperts, tokens: int) -> int:
    """Return how many values the tensor has at which a graph pauses for the CPU to compute experts."""
    return (moe.expert_width(model.hidden_size) + 2 * moe.experts_per_token) * tokens


def unpack(model: Blueprint, moe: MixtureOfExperts, packed: NDArray[np.float32]) -> tuple[NDArray[np.float32], ...]:
    """Return that tensor's inputs, routing weights and ids of experts, each as a view with a row for each token."""
    tokens = len(packed) // packed_size(model, moe, 1)
    end = moe.expert_width(model.hidden_size) * tokens
    return packed[:end].reshape(tokens, -1), *packed[end:].reshape(2, tokens, -1)


def build_experts(
    builder: ModuleBuilder, moe: MixtureOfExperts, x: Tensor, expert_ids: Tensor, routing_weights: Tensor
) -> Tensor:
    """Add the nodes of each token's experts, and return the weighted sum of their outputs."""
    graph, tokens, top_k = builder.graph, builder.tokens, moe.experts_per_token
    width, size = moe.expert_width(builder.model.hidden_size), moe.intermediate_size
    staging = builder.expert_staging
    if staging:
        expert_ids = graph.pause_at(graph.cont(expert_ids), staging.gate_up)
    gate_up = builder.project_experts("experts_gate_up", graph.reshape(x, width, 1, tokens), expert_ids, top_k)
    if moe.interleaved:
        pairs = graph.reshape(gate_up.whole(), 2, size, top_k * tokens)
        halves = graph.cont(graph.permute(pairs, 1, 0, 2))
        gate_up = Projection(graph, [(halves, 2 * size)], (top_k, tokens))
    if moe.squared_relu:
        activated = graph.relu_squared(gate_up.whole())
    elif moe.swiglu_clamp:
        activated = graph.swiglu_oai(gate_up.columns(0, size), gate_up.columns(size, size), *moe.swiglu_clamp)
    else:
        activated = limited_glu(builder, gate_up.columns(0, size), gate_up.columns(size, size), moe.swiglu_limit)
    if staging:
        graph.pause_at(activated, staging.down)
    outputs = builder.project_experts("experts_down", activated, expert_ids, top_k).whole()
    if tiles := builder.weights["experts_down"][0].tiles:
        return tiles.sum_experts(graph, outputs, routing_weights)
    outputs = graph.mul(outputs, routing_weights)
    # With all views before the first addition, GPUs weigh and add up in one kernel.
    strides = width * top_k, width * top_k * tokens
    views = [graph.view(outputs, (width, tokens, 1), strides, width * choice) for choice in range(top_k)]
    for view in views:
        graph.build_forward_expand(view)
    return reduce(graph.add, views)
