"""Weights with only some of their rows or columns, and which bytes of a file they then need."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardwright.errors import UnsupportedModelError
from shardwright.model.storage import StoredTensor, Transform, Weight, WeightPiece, WeightRole
from shardwright.quantity import MIB

_WORTH_A_REQUEST = MIB  # a smaller gap between two experts' rows is read and dropped


def with_columns(weight: Weight, spans: Sequence[range]) -> Weight:
    """They are strided in the file, and a range for each row would cost far more than reading the rest."""
    pieces = tuple(replace(piece, columns=tuple(spans)) for piece in weight.pieces)
    return replace(weight, shape=(sum(map(len, spans)), *weight.shape[1:]), pieces=pieces)


def with_rows(group: Sequence[Weight], spans: Sequence[range]) -> tuple[Weight, ...]:
    """`spans` ascend, and count the rows of one weight after those of another."""
    cropped, at = [], 0
    for weight in group:
        columns, rows, experts = weight.shape
        own, pieces, row = _within(spans, at, rows), list[WeightPiece](), 0
        for piece in weight.pieces:
            pieces += _piece_rows(piece, _within(own, row, piece.shape[-2]), weight.role)
            row += 0 if weight.routed else piece.shape[-2]
        cropped.append(replace(weight, shape=(columns, sum(map(len, own)), experts), pieces=tuple(pieces)))
        at += rows
    return tuple(cropped)


def with_values(group: Sequence[Weight], spans: Sequence[range]) -> tuple[Weight, ...]:
    """Of vectors with a value for each row of some matrices, such as their biases."""
    cropped, at = [], 0
    for weight in group:
        own, pieces, column = _within(spans, at, weight.shape[0]), [], 0
        for piece in weight.pieces:
            if piece.kind.block_values > 1:
                raise UnsupportedModelError(
                    f"the vector {piece.stored.name} is quantized and cannot be cut; use another conversion of the "
                    "model, or set spec.parallelism.mode to Pipeline"
                )
            pieces.append(replace(piece, columns=_within(own, column, piece.shape[-1])))
            column += piece.shape[-1]
        cropped.append(replace(weight, shape=(sum(map(len, own)), *weight.shape[1:]), pieces=tuple(pieces)))
        at += weight.shape[0]
    return tuple(cropped)


def _within(spans: Sequence[range], start: int, count: int) -> tuple[range, ...]:
    """What they have of `count` places from `start` on, counted from there."""
    return tuple(filter(None, (range(max(span.start - start, 0), min(span.stop - start, count)) for span in spans)))


def _piece_rows(piece: WeightPiece, spans: tuple[range, ...], role: WeightRole) -> Iterator[WeightPiece]:
    matrices, (rows, columns) = math.prod(piece.shape[:-2]), piece.shape[-2:]
    gap = piece.kind.size((rows - sum(map(len, spans))) * columns) // len(spans)
    if piece.form is Transform.TRANSPOSE or role is WeightRole.VECTOR or (matrices > 1 and gap < _WORTH_A_REQUEST):
        yield replace(piece, rows=spans)
        return

    def narrowed(stored: StoredTensor, first: int, count: int) -> StoredTensor:
        row_bytes = (stored.end - stored.start) // (matrices * rows)
        return replace(stored, start=stored.start + first * row_bytes, end=stored.start + (first + count) * row_bytes)

    for matrix in range(matrices):
        for span in spans:
            extent = matrix * rows + span.start, len(span)
            scales = piece.scales and narrowed(piece.scales, *extent)
            yield replace(piece, stored=narrowed(piece.stored, *extent), shape=(len(span), columns), scales=scales)
