"""How a weight is held at each precision. The planner counts by these rules, and the worker loads by them."""

from dataclasses import dataclass
from enum import Enum, auto

from shardwright.spec import Precision


@dataclass(frozen=True)
class TensorType:
    name: str
    ggml_id: int
    block_values: int
    block_bytes: int

    def size(self, values: int) -> int:
        return values // self.block_values * self.block_bytes


F32 = TensorType("F32", 0, 1, 4)
F16 = TensorType("F16", 1, 1, 2)
BF16 = TensorType("BF16", 30, 1, 2)
Q8_0 = TensorType("Q8_0", 8, 32, 34)
Q4_0 = TensorType("Q4_0", 2, 32, 18)
I32 = TensorType("I32", 26, 1, 4)
I64 = TensorType("I64", 27, 1, 8)
FLOAT_TYPES = {kind.name: kind for kind in (F32, F16, BF16)}


class Role(Enum):
    MATRIX = auto()
    TABLE = auto()  # the embeddings and the output head, which 4 bits would harm the most
    VECTOR = auto()


@dataclass(frozen=True)
class Weight:
    """One tensor as a worker holds it: the checkpoint's tensors in `rows`, stacked, each with that many rows."""

    role: Role
    columns: int
    rows: tuple[tuple[str, int], ...]

    @property
    def row_count(self) -> int:
        return sum(count for _, count in self.rows)


Part = dict[str, Weight]  # a layer, the embeddings or the head


def held_as(weight: Weight, stored: set[TensorType], precision: Precision) -> TensorType:
    if weight.role is Role.VECTOR:
        return F32
    if precision is Precision.FULL or weight.columns % Q8_0.block_values:
        return next(iter(stored)) if len(stored) == 1 else F32
    return Q4_0 if precision is Precision.INT4 and weight.role is Role.MATRIX else Q8_0
