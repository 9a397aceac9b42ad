"""How a weight is stored, and held at each precision. The planner counts by these rules; the worker loads by them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise

from shardwright.api.spec import Precision
from shardwright.errors import ModelError


@dataclass(frozen=True)
class TensorType:
    """One of ggml's types of value. A quantized type packs its values in blocks."""

    name: str
    ggml_id: int
    block_values: int
    block_bytes: int

    def size(self, values: int) -> int:
        """Return the bytes that so many values take."""
        return values // self.block_values * self.block_bytes


# All that ggml can multiply by.
WEIGHT_TYPES = {
    kind.name: kind
    for kind in (
        TensorType("F32", 0, 1, 4),
        TensorType("F16", 1, 1, 2),
        TensorType("BF16", 30, 1, 2),
        TensorType("Q8_0", 8, 32, 34),
        TensorType("Q5_1", 7, 32, 24),
        TensorType("Q5_0", 6, 32, 22),
        TensorType("Q4_1", 3, 32, 20),
        TensorType("Q4_0", 2, 32, 18),
        TensorType("Q1_0", 41, 128, 18),
        TensorType("Q6_K", 14, 256, 210),
        TensorType("Q5_K", 13, 256, 176),
        TensorType("Q4_K", 12, 256, 144),
        TensorType("Q3_K", 11, 256, 110),
        TensorType("Q2_K", 10, 256, 84),
        TensorType("IQ4_NL", 20, 32, 18),
        TensorType("IQ4_XS", 23, 256, 136),
        TensorType("IQ3_S", 21, 256, 110),
        TensorType("IQ3_XXS", 18, 256, 98),
        TensorType("IQ2_S", 22, 256, 82),
        TensorType("IQ2_XS", 17, 256, 74),
        TensorType("IQ2_XXS", 16, 256, 66),
        TensorType("IQ1_M", 29, 256, 56),
        TensorType("IQ1_S", 19, 256, 50),
        TensorType("TQ2_0", 35, 256, 66),
        TensorType("TQ1_0", 34, 256, 54),
        TensorType("MXFP4", 39, 32, 17),
        TensorType("NVFP4", 40, 64, 36),
    )
}
F32, F16, BF16, Q8_0, MXFP4 = (WEIGHT_TYPES[name] for name in ("F32", "F16", "BF16", "Q8_0", "MXFP4"))
FLOAT_TYPES = {kind.name: kind for kind in (F32, F16, BF16)}
I32 = TensorType("I32", 26, 1, 4)
I64 = TensorType("I64", 27, 1, 8)
INTEGER_TYPES = {kind.name: kind for kind in (I32, I64)}
# These two are only ever read from safetensors, and ggml never sees them.
FP8 = TensorType("F8_E4M3", -1, 1, 1)
E8M0 = TensorType("F8_E8M0", -2, 1, 1)  # a power of two, as a scale
_FOUR_BITS = (WEIGHT_TYPES["Q4_K"], WEIGHT_TYPES["IQ4_NL"])  # best first


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as a file's header describes it. The last axis runs along a row."""

    name: str
    file: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def check_extents(source_name: str, tensors: Iterable[StoredTensor]) -> None:
    """Check the tensors of one file. If they shared bytes, a small file could claim any amount of memory."""
    ordered = sorted(tensors, key=lambda tensor: (tensor.start, tensor.end))
    for tensor in ordered:
        if not tensor.start <= tensor.end < 2**62:
            raise ModelError(f"{tensor.file} of {source_name} is damaged: {tensor.name} lies beyond any file")
    for first, second in pairwise(ordered):
        if second.start < first.end:
            raise ModelError(
                f"{first.file} of {source_name} is damaged: {first.name} and {second.name} overlap; copy it again"
            )


class Transform(Enum):
    """What has to be done to stored values to make the weight."""

    PLAIN = auto()
    ADD_ONE = auto()
    NEGATED_EXP = auto()
    TRANSPOSE = auto()  # each expert's or head's matrix


@dataclass(frozen=True)
class ScaleGrid:
    """The scales of a whole FP8 tensor, one for each block of each matrix. A block may be a row, or all of it."""

    stored: StoredTensor
    kind: TensorType
    weight_start: int  # the tensor's offset, from which a piece that has only some of its rows can tell which
    matrix: tuple[int, int]  # rows and columns, as stored
    block: tuple[int, int]  # likewise


@dataclass(frozen=True)
class WeightPiece:
    """A stored tensor, or some rows or columns of one, that makes up part of a weight."""

    stored: StoredTensor
    kind: TensorType
    shape: tuple[int, ...]  # after the transform
    transform: Transform = Transform.PLAIN
    scales: StoredTensor | None = None  # safetensors keeps those of MXFP4 apart
    rows: tuple[range, ...] = ()  # if only these of each matrix are kept of what is read
    columns: tuple[range, ...] = ()  # likewise
    scale_grid: ScaleGrid | None = None  # of FP8

    @property
    def read_kind(self) -> TensorType:
        """The type of its rows once they are read. FP8 is multiplied by its scales on the way."""
        return F32 if self.kind == FP8 else self.kind

    @property
    def stored_tensors(self) -> list[StoredTensor]:
        """All that is read for it."""
        return [tensor for tensor in (self.stored, self.scales, self.scale_grid and self.scale_grid.stored) if tensor]

    @property
    def kept_columns(self) -> int:
        return sum(map(len, self.columns)) or self.shape[-1]

    @property
    def values(self) -> int:
        """The number of values that are kept."""
        if self.rows:
            matrices = math.prod(self.shape[:-2])
            return matrices * sum(map(len, self.rows)) * self.kept_columns
        return math.prod(self.shape[:-1]) * self.kept_columns


class WeightRole(Enum):
    """What a weight is for, which decides how far it may be quantized."""

    MATRIX = auto()
    EMBEDDING = auto()  # the embeddings and the LM head, which 4 bits would harm the most
    GATE = auto()  # routers and the like: small, and a slight error changes much
    PER_HEAD = auto()  # a small matrix for each head, applied in one product; never held in 4 bits
    SENSITIVE = auto()  # a narrow matrix that makes gates, picks or compressed keys; never held in 4 bits
    LOOKUP = auto()  # a layer's table, of which a token reads a few rows; always in host RAM
    VECTOR = auto()


@dataclass(frozen=True)
class Weight:
    """One tensor as a worker holds it: its pieces, end to end. Only a vector's may differ in type."""

    role: WeightRole
    shape: tuple[int, int, int]  # columns, rows, and experts or heads
    pieces: tuple[WeightPiece, ...]
    routed: bool = False  # whether it holds routed experts, even if there is only one

    def held_as(self, precision: Precision) -> TensorType:
        """Return its type on the device. Unless it is FP8, it is converted only if that makes it smaller."""
        if self.role is WeightRole.VECTOR:
            return F32
        stored = self.pieces[0].kind
        columns = self.shape[0]
        if stored == FP8:
            # ggml cannot multiply by it. Q8_0 is about as large, and rounds far less than FP8 already has.
            stored = BF16 if self.role is WeightRole.GATE or columns % Q8_0.block_values else Q8_0
        if precision is Precision.FULL or self.role is WeightRole.GATE:
            return stored
        takes_four_bits = precision is Precision.INT4 and self.role in (WeightRole.MATRIX, WeightRole.LOOKUP)
        wanted = _FOUR_BITS if takes_four_bits else (Q8_0,)
        best = next((kind for kind in wanted if columns % kind.block_values == 0), stored)
        return best if best.size(columns) < stored.size(columns) else stored

    def size(self, precision: Precision) -> int:
        return self.held_as(precision).size(math.prod(self.shape))


# The weights of a layer, of the embeddings or of the LM head, by name.
# Matrices with the same input share a name, and are one weight if they can be.
ModuleWeights = dict[str, tuple[Weight, ...]]


def weights_of(*modules: ModuleWeights) -> list[Weight]:
    return [weight for module in modules for group in module.values() for weight in group]


def total_sizes(weights: Sequence[Weight]) -> dict[Precision, int]:
    """Return the bytes that the weights take together at each precision."""
    return {precision: sum(weight.size(precision) for weight in weights) for precision in Precision}
