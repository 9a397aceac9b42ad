"""Collecting one module's weights from a checkpoint's tensors."""

from dataclasses import replace
from itertools import groupby

from shardwright.errors import ModelError
from shardwright.model.formats.catalog import TensorCatalog
from shardwright.model.storage import ModuleWeights, Weight, WeightPiece, WeightRole


class WeightPicker:
    """The weights of one module so far. Each is asked for by its name in a GGUF, and gets a name for graphs to use."""

    def __init__(self, catalog: TensorCatalog, prefix: str = "") -> None:
        self.weights: ModuleWeights = {}
        self._catalog = catalog
        self._prefix = prefix

    def has(self, tensor: str) -> bool:
        return self._catalog.find(self._prefix + tensor) is not None

    def ignore(self, *tensors: str) -> None:
        """Let the checkpoint have these tensors, although nothing uses them."""
        for tensor in tensors:
            self._catalog.ignore(self._prefix + tensor)

    def vector(self, name: str, tensor: str, columns: int, rows: int = 1) -> None:
        """Take a small tensor that is held in F32 at every precision."""
        pieces = self._take(tensor, rows, columns)
        self.weights[name] = (Weight(WeightRole.VECTOR, (columns, rows, 1), pieces),)

    def integers(self, name: str, tensor: str, columns: int, rows: int) -> None:
        """Take a table of small integers. It is held in F32, as a vector is."""
        piece = self._catalog.take_integers(self._prefix + tensor, (rows, columns))
        self.weights[name] = (Weight(WeightRole.VECTOR, (columns, rows, 1), (piece,)),)

    def grouped_vector(self, name: str, tensor: str, groups: int, group_size: int) -> None:
        """Take a vector that a file may hold with a row for each group."""
        found, length = self._catalog.find(self._prefix + tensor), groups * group_size
        stored_shape = (groups, group_size) if found and len(found.shape) > 1 else (1, length)
        pieces = tuple(replace(piece, shape=(1, length)) for piece in self._take(tensor, *stored_shape))
        self.weights[name] = (Weight(WeightRole.VECTOR, (length, 1, 1), pieces),)

    def matrices(
        self,
        name: str,
        columns: int,
        rows: dict[str, int],
        *,
        fused: str | None = None,
        bias: bool = False,
        role: WeightRole = WeightRole.MATRIX,
        experts: int = 0,
    ) -> None:
        """Take matrices that have the same input. A file may hold them as one, called `fused`.

        `rows` has the GGUF name and the row count of each. Their biases, if any, get the name `name.bias`.
        """
        if fused and self._is_fused(fused, rows):
            rows = {fused: sum(rows.values())}
        expert_axis = (experts,) if experts else ()
        taken = {matrix: self._take(f"{matrix}.weight", *expert_axis, rows[matrix], columns) for matrix in rows}
        # One product is faster than several, but a tensor has one type, and each expert's rows must stay together.
        if experts:
            groups = [[matrix] for matrix in rows]
        else:
            groups = [list(group) for _, group in groupby(rows, lambda matrix: taken[matrix][0].kind)]
        weights, biases = [], []
        for group in groups:
            count = sum(rows[matrix] for matrix in group)
            pieces = tuple(piece for matrix in group for piece in taken[matrix])
            weights.append(Weight(role, (columns, count, experts or 1), pieces, routed=experts > 0))
            if bias:
                bias_pieces: tuple[WeightPiece, ...] = ()
                for matrix in group:
                    bias_pieces += self._take(f"{matrix}.bias", *expert_axis, rows[matrix])
                biases.append(Weight(WeightRole.VECTOR, (count, experts or 1, 1), bias_pieces))
        self.weights[name] = tuple(weights)
        self.weights[f"{name}.bias"] = tuple(biases)

    def head_matrices(self, name: str, matrix: str, columns: int, rows: int, heads: int) -> None:
        """Take a tensor that has a matrix for each head."""
        pieces = self._take(f"{matrix}.weight", heads, rows, columns)
        self.weights[name] = (Weight(WeightRole.PER_HEAD, (columns, rows, heads), pieces),)

    def lookup_table(self, name: str, tensor: str, columns: int, least_rows: int) -> None:
        """Take a table whose rows are looked up outside any graph. It may be padded with more."""
        pieces = self._catalog.take_table(self._prefix + tensor, columns)
        rows = sum(piece.shape[0] for piece in pieces)
        if rows < least_rows:
            raise ModelError(
                f"the table {pieces[0].stored.name} of {self._catalog.source_name} has {rows} rows with all its "
                f"parts, but its settings call for {least_rows}; copy or convert the model again"
            )
        self.weights[name] = (Weight(WeightRole.LOOKUP, (columns, rows, 1), pieces),)

    def _is_fused(self, fused: str, rows: dict[str, int]) -> bool:
        found = self._catalog.find(f"{self._prefix}{fused}.weight")
        if found is None:
            return False
        # Phi-3's GGUF gives the whole the name of one half.
        return fused not in rows or found.shape[0] == sum(rows.values())

    def _take(self, tensor: str, *shape: int) -> tuple[WeightPiece, ...]:
        return self._catalog.take(self._prefix + tensor, shape)
