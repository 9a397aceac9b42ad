"""Finding a blueprint's tensors in a checkpoint. They are asked for by the names that GGUF gives them."""

import math
import re

from shardwright.errors import ModelError, UnsupportedModelError
from shardwright.model.storage import WEIGHT_TYPES, StoredTensor, WeightPiece

Shape = tuple[int, ...]


class TensorCatalog:
    """Of a GGUF. It notes which tensors were taken, so that none is ignored in silence."""

    def __init__(self, source_name: str, tensors: dict[str, StoredTensor]) -> None:
        self.source_name, self.tensors = source_name, tensors
        self._left = dict(tensors)

    def spellings(self, name: str) -> list[str]:
        """What the file may call it."""
        return [name]

    def find(self, name: str) -> StoredTensor | None:
        return next((self.tensors[spelt] for spelt in self.spellings(name) if spelt in self.tensors), None)

    def take(self, name: str, shape: Shape) -> tuple[WeightPiece, ...]:
        tensor = self.claim(self.spellings(name), shape)
        return (WeightPiece(tensor, WEIGHT_TYPES[tensor.dtype], shape),)

    def claim(self, spellings: list[str], shape: Shape) -> StoredTensor:
        tensor = next((self.tensors[spelt] for spelt in spellings if spelt in self.tensors), None)
        if tensor is None:
            raise ModelError(f"{self.source_name} lacks the tensor {spellings[0]}, which its settings call for")
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise ModelError(
                f"{tensor.name} of {self.source_name} has the shape {tensor.shape}, but its settings say {shape}"
            )
        self._left.pop(tensor.name, None)
        return tensor

    def pass_over(self, name: str) -> None:
        for spelt in self.spellings(name):
            self._left.pop(spelt, None)

    def matters(self, stored_name: str, layers: int) -> bool:
        """Images, sound and the layers that draft further tokens do not."""
        if in_layer := re.match(r"blk\.(\d{1,9})\.", stored_name):
            return int(in_layer[1]) < layers and "attn_rot_embd" not in stored_name
        return not stored_name.startswith(("v.", "a.", "mm.", "mtp."))

    def refuse_leftovers(self, layers: int) -> None:
        for name, tensor in self._left.items():
            if math.prod(tensor.shape) and self.matters(name, layers):
                raise UnsupportedModelError(
                    f"{self.source_name} has the tensor {name[:200]}, which its architecture has no use for as it "
                    "is implemented here; use another conversion or quantization of the model"
                )


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
