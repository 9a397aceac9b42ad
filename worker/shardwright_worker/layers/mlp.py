"""The feed-forward block: an MLP, experts, or both."""

from functools import reduce

from shardwright.model.blueprint import Experts, Layer
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.block import Block, Product

_LEAST_TOTAL = 2**-14  # the fused router has a floor here; the likeliest expert alone is far above it


def feed(b: Block, layer: Layer, x: Tensor) -> Tensor:
    g, normed = b.g, b.norm("feed_norm", x)
    match layer.mlp, layer.experts:
        case mlp, None if mlp:
            return b.total(_mlp(b, mlp.width, normed))
        case None, experts if experts:
            routed = _experts(b, experts, normed, normed)
            if not experts.shared:
                return b.total(routed)
            share = g.apply("sigmoid", b.project("shared_router", normed).whole())
            return b.total(g.add(routed, g.times(_mlp(b, experts.shared, normed), share)))
        case mlp, experts if mlp and experts:
            for_router = g.scale(b.norm("router_norm", x), b.model.width**-0.5)
            dense = b.total(_mlp(b, mlp.width, normed))
            routed = b.total(_experts(b, experts, for_router, b.norm("experts_norm", x)))
            return g.add(b.norm("mlp_out_norm", dense), b.norm("experts_out_norm", routed))
    raise ValueError("a layer needs an MLP or experts")


def _mlp(b: Block, width: int, x: Tensor) -> Tensor:
    gate_up = b.project_halves("gate_up", x, b.model.width)
    inner = b.g.gated(b.model.activation, gate_up.columns(0, width), gate_up.columns(width, width))
    return b.project("down", inner).whole()


def _experts(b: Block, experts: Experts, for_router: Tensor, x: Tensor) -> Tensor:
    g, n, used, width = b.g, b.tokens, experts.used, b.model.width
    chosen, shares = _route(b, experts, for_router)
    gate_up = b.project_chosen("experts_gate_up", g.reshape(x, width, 1, n), chosen, used)
    if experts.alternating:
        apart = g.dense(g.permute(g.reshape(gate_up.whole(), 2, experts.width, used * n), 1, 0, 2))
        gate_up = Product(g, [(apart, 2 * experts.width)], (used, n))
    gate, up = gate_up.columns(0, experts.width), gate_up.columns(experts.width, experts.width)
    inner = g.gated_with_clamp(gate, up, *experts.clamp) if experts.clamp else g.gated(b.model.activation, gate, up)
    outputs = g.times(b.project_chosen("experts_down", inner, chosen, used).whole(), shares)
    # With all views before the first addition, GPUs weigh and add up in one kernel.
    steps = width * used, width * used * n
    return reduce(g.add, [g.run_now(g.view(outputs, (width, n, 1), steps, width * rank)) for rank in range(used)])


def _route(b: Block, experts: Experts, x: Tensor) -> tuple[Tensor, Tensor]:
    """For each token, its experts and their shares. GPUs fuse just these nodes, in this order, into one kernel."""
    g, n, used = b.g, b.tokens, experts.used
    probabilities = g.apply("soft_max", b.project("router", x).whole())
    chosen = g.largest(probabilities, used)
    shares = g.get_rows(g.reshape(probabilities, 1, experts.count, n), chosen)
    if experts.normalized:
        shares = g.reshape(shares, used, n)
        shares = g.reshape(g.divide(shares, g.at_least(g.sum_rows(shares), _LEAST_TOTAL)), 1, used, n)
    g.run_now(shares)
    if "expert_scales" in b.weights:
        scales = g.get_rows(g.repeat(b.vector("expert_scales"), 1, experts.count, n), chosen)
        shares = g.run_now(g.times(shares, scales))
    return chosen, shares
