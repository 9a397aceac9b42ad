"""What the code for one block of a layer works with: a graph, its weights, and the step's tokens."""

from dataclasses import dataclass

from shardwright.model.blueprint import Blueprint
from shardwright.model.storage import TensorType
from shardwright_worker.ggml import Graph, Tensor, Tiles


@dataclass(frozen=True)
class DeviceWeight:
    """A weight on the device."""

    tensor: Tensor
    rows: int
    tiles: Tiles | None
    kind: TensorType


Tensors = dict[str, list[DeviceWeight]]  # a part's weights


@dataclass(frozen=True)
class Product:
    """The outputs of matrices that took the same input, side by side, in however many tensors."""

    g: Graph
    tensors: list[tuple[Tensor, int]]  # each with its width
    rows: tuple[int, int]  # tokens and 1, or experts and tokens

    def whole(self) -> Tensor:
        ((tensor, _),) = self.tensors
        return tensor

    def columns(self, start: int, count: int) -> Tensor:
        tensor, width, at = self._holding(start)
        return tensor if count == width else self.g.view(tensor, (count, *self.rows), (width, width * self.rows[0]), at)

    def heads(self, start: int, count: int, dim: int, step: int = 0) -> Tensor:
        tensor, width, at = self._holding(start)
        return self.g.view(tensor, (dim, count, self.rows[0]), (step or dim, width), at)

    def _holding(self, column: int) -> tuple[Tensor, int, int]:
        for tensor, width in self.tensors:
            if column < width:
                return tensor, width, column
            column -= width
        raise IndexError(column)


@dataclass(frozen=True)
class Block:
    g: Graph
    model: Blueprint
    weights: Tensors
    tokens: int
    is_slice: bool = False

    def total(self, x: Tensor) -> Tensor:
        """Of a product whose inputs are heads or a feed-forward width. A slice has only its own summand of it."""
        return self.g.pause_at(x) if self.is_slice else x

    def vector(self, name: str) -> Tensor:
        return self.weights[name][0].tensor

    def norm(self, name: str | None, x: Tensor) -> Tensor:
        return self.g.rms_norm(x, self.vector(name) if name else None, self.model.epsilon)

    def project(self, name: str, x: Tensor) -> Product:
        products = [
            (held.tiles.multiply(self.g, x, self.tokens) if held.tiles else self.g.multiply(held.tensor, x), held.rows)
            for held in self.weights[name]
        ]
        for index, bias in enumerate(self.weights[f"{name}.bias"]):
            products[index] = self.g.add(products[index][0], bias.tensor), products[index][1]
        return Product(self.g, products, (self.tokens, 1))

    def project_halves(self, name: str, x: Tensor, columns: int) -> Product:
        """`project` for a gate's matrix and the one it gates. A device that fuses them must see them as two."""
        held, *others = self.weights[name]
        if others or self.weights[f"{name}.bias"] or not self.g.fuses_gates:
            return self.project(name, x)
        g, rows = self.g, held.rows // 2
        size = columns * rows
        halves = [
            g.run_now(g.view(held.tensor, (columns, rows, 1), (columns, size), at, held.kind)) for at in (0, size)
        ]
        return Product(g, [(g.multiply(half, x), rows) for half in halves], (self.tokens, 1))

    def project_chosen(self, name: str, x: Tensor, chosen: Tensor, used: int) -> Product:
        products = [(self.g.multiply_chosen(held.tensor, x, chosen), held.rows) for held in self.weights[name]]
        for index, bias in enumerate(self.weights[f"{name}.bias"]):
            products[index] = self.g.add_chosen(products[index][0], bias.tensor, chosen), products[index][1]
        return Product(self.g, products, (used, self.tokens))
