"""The graph of manifold-constrained hyper-connections."""

from functools import reduce

from shardwright.model.layers.streams.base import BlockName
from shardwright.model.layers.streams.manifold import ManifoldHyperConnection
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.builder import ModuleBuilder, Projection
from shardwright_worker.layers.streams.base import BuildBlock, HyperConnectionModule

_PRE, _POST, _COMB = range(3)  # the parts of the mixes, in their order


class ManifoldHyperConnectionModule(HyperConnectionModule):
    """The hyper-connections of DeepSeek V4 and GLM-5.3-Flash."""

    def __init__(self, connection: ManifoldHyperConnection) -> None:
        self._connection = connection
        self.extra_tensors = 48 + 10 * connection.sinkhorn_iterations  # most are only for `_sinkhorn`

    def around(self, builder: ModuleBuilder, block: BlockName, streams: Tensor, build_block: BuildBlock) -> Tensor:
        graph, name = builder.graph, f"hc_{block}"
        mixes = self._mixes(builder, name, streams)
        post = graph.scale(graph.sigmoid(self._logits(builder, name, mixes, _POST)), 2)
        comb = self._comb(builder, name, mixes)
        x = graph.build_forward_expand(self._weighted_sum(builder, name, mixes, streams))
        return graph.build_forward_expand(graph.dsv4_hc_post(build_block(x), streams, post, comb))

    def collapse(self, builder: ModuleBuilder, streams: Tensor) -> Tensor:
        if self._connection.learned_collapse:
            return self._weighted_sum(builder, "output_hc", self._mixes(builder, "output_hc", streams), streams)
        graph, size, count = builder.graph, builder.model.hidden_size, self._connection.streams
        side_by_side = Projection(graph, [(streams, count * size)], (builder.tokens, 1))
        first, *others = (side_by_side.columns(index * size, size) for index in range(count))
        return graph.scale(reduce(graph.add, others, graph.cont(first)), 1 / count)

    def _mixes(self, builder: ModuleBuilder, name: str, streams: Tensor) -> Projection:
        size = self._connection.streams * builder.model.hidden_size
        return builder.project(name, builder.norm(None, builder.graph.reshape(streams, size, builder.tokens)))

    def _weighted_sum(self, builder: ModuleBuilder, name: str, mixes: Projection, streams: Tensor) -> Tensor:
        graph = builder.graph
        pre = graph.scale_bias(graph.sigmoid(self._logits(builder, name, mixes, _PRE)), 1, self._connection.epsilon)
        return graph.dsv4_hc_pre(streams, pre)

    def _comb(self, builder: ModuleBuilder, name: str, mixes: Projection) -> Tensor:
        graph, connection = builder.graph, self._connection
        if not graph.has_hc_comb:
            return self._sinkhorn(builder, self._logits(builder, name, mixes, _COMB))
        scales, biases = builder.vector(f"{name}_scale"), builder.vector(f"{name}_base")
        return graph.dsv4_hc_comb(mixes.whole(), scales, biases, connection.epsilon, connection.sinkhorn_iterations)

    def _sinkhorn(self, builder: ModuleBuilder, logits: Tensor) -> Tensor:
        """Do in small nodes what `dsv4_hc_comb` does. Left to the CPU, it would cut the graph at every block."""
        graph, count, epsilon = builder.graph, self._connection.streams, self._connection.epsilon
        comb = graph.scale_bias(graph.soft_max(graph.reshape(logits, count, count, builder.tokens)), 1, epsilon)
        for _ in range(2 * self._connection.sinkhorn_iterations - 1):  # columns and rows in turn
            comb = graph.cont(graph.permute(comb, 1, 0, 2))
            comb = graph.div(comb, graph.scale_bias(graph.sum_rows(comb), 1, epsilon))
        return graph.cont(graph.permute(comb, 1, 0, 2))

    def _logits(self, builder: ModuleBuilder, name: str, mixes: Projection, part: int) -> Tensor:
        """Return a part of the mixes, with its scale and its biases."""
        graph, count = builder.graph, self._connection.streams
        start, size = part * count, count * count if part == _COMB else count
        scale = graph.view(builder.vector(f"{name}_scale"), (1, 1, 1), (1, 1), part)
        biases = graph.view(builder.vector(f"{name}_base"), (size, 1, 1), (size, size), start)
        return graph.add(graph.mul(graph.cont(mixes.columns(start, size)), scale), biases)
