"""Finding a blueprint's tensors in a checkpoint. They are asked for by the names that GGUF gives them."""

import math
import re

from shardwright.errors import ModelError, UnsupportedModelError
from shardwright.model.storage import INTEGER_TYPES, WEIGHT_TYPES, StoredTensor, WeightPiece

StoredShape = tuple[int, ...]  # the last axis runs along a row


class TensorCatalog:
    """The tensors of a GGUF. It notes which were taken, so that none is ignored in silence."""

    def __init__(self, source_name: str, tensors: dict[str, StoredTensor]) -> None:
        self.source_name = source_name
        self.tensors = tensors
        self._unclaimed = dict(tensors)

    def stored_names(self, name: str) -> list[str]:
        """Return the names that the file may have for a tensor, the most usual first."""
        return [name]

    def add_mtp_layer(self, like: int) -> None:
        """Let names refer to a layer for multi-token prediction, which is built like this one and comes last."""

    def find(self, name: str) -> StoredTensor | None:
        return self._first_of(self.stored_names(name))

    def take(self, name: str, shape: StoredShape) -> tuple[WeightPiece, ...]:
        """Return the stored pieces that make up a tensor, which must have this shape."""
        tensor = self._claim(self.stored_names(name), shape)
        if tensor.dtype not in WEIGHT_TYPES:
            raise UnsupportedModelError(
                f"{tensor.name} of {self.source_name} is stored as {tensor.dtype}, which ggml cannot multiply by; "
                "use another quantization, such as Q4_K_M"
            )
        return (WeightPiece(tensor, WEIGHT_TYPES[tensor.dtype], shape),)

    def take_integers(self, name: str, shape: StoredShape) -> WeightPiece:
        """Return a table of integers, which must have this shape."""
        tensor = self._claim(self.stored_names(name), shape)
        kind = INTEGER_TYPES.get(tensor.dtype)
        if kind is None or tensor.end - tensor.start != kind.size(math.prod(shape)):
            raise ModelError(
                f"{tensor.name} of {self.source_name} is damaged: it is {tensor.dtype}, and no whole table of I32 or "
                "I64; convert the model again"
            )
        return WeightPiece(tensor, kind, shape)

    def take_table(self, name: str, columns: int) -> tuple[WeightPiece, ...]:
        """Return the pieces of a layer's lookup table, however many rows it has. A GGUF names it after no layer."""
        name = name.split(".", 2)[2]
        found = self.find(name)
        return self.take(name, (found.shape[0] if found else 1, columns))

    def ignore(self, name: str) -> None:
        for stored_name in self.stored_names(name):
            self._unclaimed.pop(stored_name, None)

    def refuse_leftovers(self, layers: int) -> None:
        """Raise an error if a tensor that should change the model's output has not been taken."""
        for name, tensor in self._unclaimed.items():
            if math.prod(tensor.shape) and self._affects_text(name, layers):
                raise UnsupportedModelError(
                    f"{self.source_name} has the tensor {name[:200]}, which its architecture has no use for as it "
                    "is implemented here; use another conversion or quantization of the model"
                )

    def _first_of(self, stored_names: list[str]) -> StoredTensor | None:
        return next((self.tensors[name] for name in stored_names if name in self.tensors), None)

    def _claim(self, stored_names: list[str], shape: StoredShape) -> StoredTensor:
        tensor = self._first_of(stored_names)
        if tensor is None:
            raise ModelError(f"{self.source_name} lacks the tensor {stored_names[0]}, which its settings call for")
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise ModelError(
                f"{tensor.name} of {self.source_name} has the shape {tensor.shape}, but its settings say {shape}"
            )
        self._unclaimed.pop(tensor.name, None)
        return tensor

    def _affects_text(self, stored_name: str, layers: int) -> bool:
        """The encoders of images and sound, and the layers for multi-token prediction, do not."""
        if in_layer := re.match(r"blk\.(\d{1,9})\.", stored_name):
            return int(in_layer[1]) < layers and "attn_rot_embd" not in stored_name
        return not stored_name.startswith(("v.", "a.", "mm.", "mtp."))


def _squeezed(shape: StoredShape) -> StoredShape:
    return tuple(size for size in shape if size != 1)
