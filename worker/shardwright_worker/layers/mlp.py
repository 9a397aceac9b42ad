"""The graph of an MLP."""

from shardwright.model.layers.mlp import Mlp
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.base import FeedForwardModule
from shardwright_worker.layers.builder import ModuleBuilder


class MlpModule(FeedForwardModule):
    """A dense feed-forward block."""

    def __init__(self, mlp: Mlp) -> None:
        self._mlp = mlp

    def build(self, builder: ModuleBuilder, x: Tensor) -> Tensor:
        return builder.all_reduce(build_mlp(builder, self._mlp, builder.norm("ffn_norm", x)))


def build_mlp(builder: ModuleBuilder, mlp: Mlp, x: Tensor) -> Tensor:
    """Add an MLP's nodes for the normalized input `x`, without the all-reduce."""
    if mlp.squared_relu:
        return builder.project("down", builder.graph.relu_squared(builder.project("gate_up", x).whole())).whole()
    size = mlp.intermediate_size
    gate_up = builder.project_gate_up("gate_up", x)
    activated = limited_glu(builder, gate_up.columns(0, size), gate_up.columns(size, size), mlp.swiglu_limit)
    return builder.project("down", activated).whole()


def limited_glu(builder: ModuleBuilder, gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    """Return activation(gate) * up, of inputs that are clamped if there is a limit."""
    return builder.graph.swiglu_clamp(gate, up, limit) if limit else builder.glu(gate, up)
