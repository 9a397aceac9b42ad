"""The operations that every kind of layer builds its graph from: norms and projections by its own weights."""

from dataclasses import dataclass

from shardwright.model.blueprint import Activation, Blueprint
from shardwright.model.storage import TensorType
from shardwright_worker.ggml import Graph, PauseCallback, Tensor, Tiles


@dataclass(frozen=True)
class DeviceWeight:
    """A weight on the device."""

    tensor: Tensor
    rows: int
    tiles: Tiles | None  # if it is in the layout of our CPU kernels
    kind: TensorType


DeviceWeights = dict[str, list[DeviceWeight]]  # of one module, by name


@dataclass(frozen=True)
class Projection:
    """The outputs of matrices that took the same input, side by side, in however many tensors."""

    graph: Graph
    tensors: list[tuple[Tensor, int]]  # each with its number of columns
    rows: tuple[int, int]  # tokens and 1, or experts and tokens

    def whole(self) -> Tensor:
        ((tensor, _),) = self.tensors
        return tensor

    def columns(self, start: int, count: int) -> Tensor:
        """Return a view of these columns, which must lie within one tensor."""
        tensor, size, offset = self._locate(start)
        if count == size:
            return tensor
        return self.graph.view(tensor, (count, *self.rows), (size, size * self.rows[0]), offset)

    def heads(self, start: int, count: int, head_dim: int, stride: int = 0) -> Tensor:
        """Return a view of `count` heads from column `start` on. They are `stride` apart, or adjacent."""
        tensor, size, offset = self._locate(start)
        return self.graph.view(tensor, (head_dim, count, self.rows[0]), (stride or head_dim, size), offset)

    def _locate(self, column: int) -> tuple[Tensor, int, int]:
        for tensor, size in self.tensors:
            if column < size:
                return tensor, size, column
            column -= size
        raise IndexError(column)


@dataclass(frozen=True)
class ExpertStaging:
    """What copies a layer's experts from host RAM to the device, just before each of their two products."""

    gate_up: PauseCallback  # is given the ids of the tokens' experts
    down: PauseCallback


@dataclass(frozen=True)
class NgramInputs:
    """The inputs of the layer that has an n-gram embedding."""

    embeddings: Tensor  # of each row
    newest_rows: Tensor  # those that its convolution keeps, among each request's kept inputs and then its new ones


@dataclass(frozen=True)
class ModuleBuilder:
    """What adds the nodes of one module (a layer, the embeddings or the LM head) to a graph for so many tokens."""

    graph: Graph
    model: Blueprint
    weights: DeviceWeights
    tokens: int
    tensor_parallel: bool = False
    # If the layer's routed experts are in host RAM, it has one of these two.
    cpu_experts: PauseCallback | None = None
    expert_staging: ExpertStaging | None = None
    token_ids: Tensor | None = None  # I32, one for each row, if any layer of the shard reads them
    ngrams: NgramInputs | None = None  # if any layer of the shard has an n-gram embedding

    def all_reduce(self, x: Tensor) -> Tensor:
        """After a row-parallel matrix product each rank has a partial sum, so the graph pauses to all-reduce it."""
        return self.graph.pause_at(x) if self.tensor_parallel else x

    def vector(self, name: str) -> Tensor:
        return self.weights[name][0].tensor

    def norm(self, name: str | None, x: Tensor) -> Tensor:
        """Apply an RMS norm with the weight of this name, or with none."""
        normed = self.graph.rms_norm(x, self.model.norm_epsilon)
        return self.graph.mul(normed, self.vector(name)) if name else normed

    def input_norm(self, name: str, x: Tensor) -> Tensor:
        """Apply the norm with which a block or the LM head begins, unless the model's hyper-connections replace it."""
        return self.norm(name, x) if self.model.has_input_norms else x

    def glu(self, gate: Tensor, up: Tensor) -> Tensor:
        """Return activation(gate) * up, with the model's activation."""
        if self.model.activation is Activation.SILU:
            return self.graph.swiglu_split(gate, up)
        return self.graph.geglu_split(gate, up)

    def project(self, name: str, x: Tensor) -> Projection:
        """Multiply by the matrices of this name, and add their biases."""
        graph, matrices = self.graph, self.weights[name]
        outputs = [each.tiles.mul_mat(graph, x) if each.tiles else graph.mul_mat(each.tensor, x) for each in matrices]
        for index, bias in enumerate(self.weights[f"{name}.bias"]):
            outputs[index] = graph.add(outputs[index], bias.tensor)
        return Projection(graph, _with_sizes(outputs, matrices), (self.tokens, 1))

    def project_gate_up(self, name: str, x: Tensor) -> Projection:
        """Project by an MLP's gate and up matrices. A device that fuses them with the GLU must see them as two."""
        graph = self.graph
        matrix, *others = self.weights[name]
        if others or self.weights[f"{name}.bias"] or not graph.fuses_glu:
            return self.project(name, x)
        columns = self.model.hidden_size
        rows = matrix.rows // 2
        size = columns * rows
        halves = [
            graph.build_forward_expand(
                graph.view(matrix.tensor, (columns, rows, 1), (columns, size), offset, matrix.kind)
            )
            for offset in (0, size)
        ]
        return Projection(graph, [(graph.mul_mat(half, x), rows) for half in halves], (self.tokens, 1))

    def project_heads(self, name: str, heads: Tensor) -> Tensor:
        """Multiply each head of each token by that head's own matrix. The result is not contiguous."""
        graph, (matrices,) = self.graph, self.weights[name]
        return graph.permute(graph.mul_mat(matrices.tensor, graph.permute(heads, 0, 2, 1)), 0, 2, 1)

    def project_experts(self, name: str, x: Tensor, expert_ids: Tensor, experts_per_token: int) -> Projection:
        """Project each token by the matrices of its own experts."""
        graph, matrices = self.graph, self.weights[name]
        outputs = [
            each.tiles.mul_mat_id(graph, x, expert_ids) if each.tiles else graph.mul_mat_id(each.tensor, x, expert_ids)
            for each in matrices
        ]
        for index, bias in enumerate(self.weights[f"{name}.bias"]):
            outputs[index] = graph.add_id(outputs[index], bias.tensor, expert_ids)
        return Projection(graph, _with_sizes(outputs, matrices), (experts_per_token, self.tokens))


def _with_sizes(outputs: list[Tensor], matrices: list[DeviceWeight]) -> list[tuple[Tensor, int]]:
    return [(output, matrix.rows) for output, matrix in zip(outputs, matrices, strict=True)]
