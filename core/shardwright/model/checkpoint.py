"""A checkpoint's settings and headers, checked against each other before any weight is fetched."""

import json
from dataclasses import dataclass

from pydantic import ValidationError

from shardwright.errors import ModelError, UnsupportedModelError
from shardwright.model.llama import Llama
from shardwright.model.profile import LayerProfile, ModelProfile, Sizes
from shardwright.model.safetensors import StoredTensor, find_tensors
from shardwright.model.sources import Source
from shardwright.model.storage import F16, FLOAT_TYPES, Part, Role, TensorType, Weight, held_as
from shardwright.quantity import MIB
from shardwright.records import Json
from shardwright.spec import Precision

MAX_CONFIG_BYTES = 16 * MIB


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    settings: Json
    config: Llama
    tensors: dict[str, StoredTensor]

    def held_as(self, weight: Weight, precision: Precision) -> TensorType:
        return held_as(weight, {self._stored(name, rows, weight).type() for name, rows in weight.rows}, precision)

    def _stored(self, name: str, rows: int, weight: Weight) -> StoredTensor:
        if name not in self.tensors:
            raise ModelError(f"{self.source.name} lacks the tensor {name}, which its config.json calls for")
        tensor = self.tensors[name]
        shape = (weight.columns,) if weight.role is Role.VECTOR else (rows, weight.columns)
        if tensor.shape != shape:
            raise ModelError(f"{name} of {self.source.name} has the shape {tensor.shape}, but config.json says {shape}")
        return tensor

    def _size(self, weight: Weight, precision: Precision) -> int:
        return self.held_as(weight, precision).size(weight.row_count * weight.columns)

    def size(self, part: Part, precision: Precision) -> int:
        return sum(self._size(weight, precision) for weight in part.values())

    def _sizes(self, part: Part) -> Sizes:
        return {precision: self.size(part, precision) for precision in Precision}

    def profile(self) -> ModelProfile:
        config = self.config
        layers = [config.layer(index) for index in range(config.num_hidden_layers)]
        embedding, head = config.embedding(), config.head()
        cache_bytes = F16.size(2 * config.key_width)
        return ModelProfile(
            layers=[LayerProfile(weights=self._sizes(layer), cache_bytes_per_token=cache_bytes) for layer in layers],
            embedding=self._sizes(embedding),
            head=self._sizes(head),
            tied=self._sizes({name: weight for name, weight in head.items() if weight in embedding.values()}),
            staging={precision: self._staging(layers, precision) for precision in Precision},
            working_bytes_per_token=4 * config.working_values,
            vocab_size=config.vocab_size,
            max_seq_len=config.max_position_embeddings,
        )

    def _staging(self, layers: list[Part], precision: Precision) -> int:
        weights = (weight for layer in layers for weight in layer.values())
        quantized = (weight for weight in weights if self.held_as(weight, precision).name not in FLOAT_TYPES)
        return max((self._size(weight, precision) for weight in quantized), default=0)


def read_json(source: Source, file: str) -> Json | None:
    data = source.read(file, MAX_CONFIG_BYTES)
    if data is None:
        return None
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} of {source.name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{file} of {source.name} is not a JSON object")
    return value


def open_checkpoint(source: Source) -> Checkpoint:
    settings = read_json(source, "config.json")
    if settings is None:
        raise ModelError(
            f"no model was found at {source.name}: there is no config.json; check spec.model.source and .revision"
        )
    config = _read_config(source.name, settings)
    return Checkpoint(source, settings, config, find_tensors(source))


def _read_config(name: str, settings: Json) -> Llama:
    architectures = settings.get("architectures") or ["LlamaForCausalLM"]
    if settings.get("model_type") != "llama" or architectures != ["LlamaForCausalLM"]:
        given = settings.get("architectures") or "unnamed"
        raise UnsupportedModelError(
            f"{name} has an unsupported architecture: {given[0] if isinstance(given, list) else given} "
            f"(model_type {settings.get('model_type')}); use a Llama-architecture model (LlamaForCausalLM)"
        )
    if settings.get("quantization_config"):
        raise UnsupportedModelError(
            f"{name} is already quantized (quantization_config); use the unquantized model with spec.quantization"
        )
    try:
        return Llama.model_validate(settings)
    except ValidationError as error:
        detail = error.errors()[0]
        setting = detail["loc"][-1] if detail["loc"] else "settings"
        if detail["type"] == "literal_error":
            raise UnsupportedModelError(
                f"{name} sets {setting} to {detail['input']!r}, which is not supported; "
                f"use a model where it is {detail['ctx']['expected']}"
            ) from None
        raise ModelError(f"config.json of {name} is not valid: {setting}: {detail['msg']}") from None
