"""The graphs of mixtures of experts."""

from functools import reduce

from shardwright.model.layers.moe import MixtureOfExperts, MlpBesideExperts
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.base import FeedForwardModule
from shardwright_worker.layers.builder import ModuleBuilder, Projection
from shardwright_worker.layers.mlp import build_mlp

_MIN_WEIGHT_SUM = 2**-14  # the fused router has a floor here; the likeliest expert alone is far above it


class MoeModule(FeedForwardModule):
    """A mixture of experts, with or without a shared expert."""

    def __init__(self, moe: MixtureOfExperts) -> None:
        self._moe = moe
        self.extra_tensors = _extra_tensors(moe)

    def build(self, builder: ModuleBuilder, x: Tensor) -> Tensor:
        graph = builder.graph
        normed = builder.norm("ffn_norm", x)
        expert_ids, routing_weights = _route(builder, self._moe, normed)
        output = _run_experts(builder, self._moe, normed, expert_ids, routing_weights)
        if self._moe.shared_expert:
            gate = graph.sigmoid(builder.project("shared_expert_gate", normed).whole())
            output = graph.add(output, graph.mul(build_mlp(builder, self._moe.shared_expert, normed), gate))
        return builder.all_reduce(output)


class MlpBesideExpertsModule(FeedForwardModule):
    """Gemma 4's MLP and mixture of experts, side by side."""

    def __init__(self, both: MlpBesideExperts) -> None:
        self._mlp = both.mlp
        self._moe = both.moe
        self.extra_tensors = _extra_tensors(both.moe)

    def build(self, builder: ModuleBuilder, x: Tensor) -> Tensor:
        graph, moe = builder.graph, self._moe
        dense = builder.all_reduce(build_mlp(builder, self._mlp, builder.norm("ffn_norm", x)))
        router_input = graph.scale(builder.norm("router_norm", x), builder.model.hidden_size**-0.5)
        expert_ids, routing_weights = _route(builder, moe, router_input)
        all_scales = graph.repeat(builder.vector("expert_scales"), 1, moe.experts, builder.tokens)
        routing_weights = graph.build_forward_expand(graph.mul(routing_weights, graph.get_rows(all_scales, expert_ids)))
        routed = _run_experts(builder, moe, builder.norm("experts_norm", x), expert_ids, routing_weights)
        routed = builder.all_reduce(routed)
        return graph.add(builder.norm("mlp_out_norm", dense), builder.norm("experts_out_norm", routed))


def _extra_tensors(moe: MixtureOfExperts) -> int:
    return 64 + 2 * moe.experts_per_token


def _route(builder: ModuleBuilder, moe: MixtureOfExperts, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their weights. GPUs fuse just these nodes, in this order, into one kernel."""
    graph, tokens, top_k = builder.graph, builder.tokens, moe.experts_per_token
    probabilities = graph.soft_max(builder.project("router", x).whole())
    expert_ids = graph.argsort_top_k(probabilities, top_k)
    weights = graph.get_rows(graph.reshape(probabilities, 1, moe.experts, tokens), expert_ids)
    if moe.renormalize:
        weights = graph.reshape(weights, top_k, tokens)
        totals = graph.clamp(graph.sum_rows(weights), low=_MIN_WEIGHT_SUM)
        weights = graph.reshape(graph.div(weights, totals), 1, top_k, tokens)
    return expert_ids, graph.build_forward_expand(weights)


def _run_experts(
    builder: ModuleBuilder, moe: MixtureOfExperts, x: Tensor, expert_ids: Tensor, routing_weights: Tensor
) -> Tensor:
    """Return the weighted sum of the outputs of each token's experts."""
    graph, tokens, top_k = builder.graph, builder.tokens, moe.experts_per_token
    hidden_size, size = builder.model.hidden_size, moe.intermediate_size
    gate_up = builder.project_experts("experts_gate_up", graph.reshape(x, hidden_size, 1, tokens), expert_ids, top_k)
    if moe.interleaved:
        pairs = graph.reshape(gate_up.whole(), 2, size, top_k * tokens)
        halves = graph.cont(graph.permute(pairs, 1, 0, 2))
        gate_up = Projection(graph, [(halves, 2 * size)], (top_k, tokens))
    gate, up = gate_up.columns(0, size), gate_up.columns(size, size)
    activated = graph.swiglu_oai(gate, up, *moe.swiglu_clamp) if moe.swiglu_clamp else builder.glu(gate, up)
    outputs = graph.mul(builder.project_experts("experts_down", activated, expert_ids, top_k).whole(), routing_weights)
    # With all views before the first addition, GPUs weigh and add up in one kernel.
    strides = hidden_size * top_k, hidden_size * top_k * tokens
    views = [graph.view(outputs, (hidden_size, tokens, 1), strides, hidden_size * choice) for choice in range(top_k)]
    for view in views:
        graph.build_forward_expand(view)
    return reduce(graph.add, views)
