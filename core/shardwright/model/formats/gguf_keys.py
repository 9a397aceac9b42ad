"""A GGUF's settings in the words of config.json, so that an architecture is described once for both formats."""

import math
from typing import Any

import numpy as np

from shardwright.errors import ModelError, UnsupportedModelError
from shardwright.model.formats.gguf import GgufHeader
from shardwright.records import Json
from shardwright.sources import Source

MAX_LAYERS = 512
_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
_GATING_FUNCTIONS = {1: "softmax", 2: "sigmoid", 4: "sqrtsoftplus"}
# These change nothing for text, or repeat what the tensors' shapes say.
_NO_EFFECT = (
    "vocab_size",
    "tensor_data_layout",
    "attention.value_length",
    "rope.scaling.finetuned",
    "rope.dimension_sections",
    "n_deepstack_layers",
    "vision.",
    "audio.",
    "mm.",
)


class GgufKeys:
    """A GGUF's keys under its architecture's name. It notes which were read, so that none is ignored in silence."""

    def __init__(self, source: Source, header: GgufHeader, architecture: str) -> None:
        self._source = source
        self._header = header
        self._prefix = f"{architecture}."
        self._read = {f"{self._prefix}pooling_type"}  # by pooling.py, for every architecture
        # Layers for multi-token prediction come last, and the answer does not depend on them.
        self.layers = self.number("block_count") - self.number("nextn_predict_layers", 0)
        if not 0 < self.layers <= MAX_LAYERS:
            raise ModelError(f"{source.name} has {self.layers} layers; the limit is {MAX_LAYERS}")

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(self._prefix + key)
        return self._header.metadata.get(self._prefix + key, default)

    def number(self, key: str, default: int | None = None, least: int = 0) -> int:
        value = self.get(key, default)
        if not isinstance(value, int) or value < least:
            raise self._invalid(key)
        return value

    def per_layer(self, key: str) -> list[int]:
        value = self.get(key)
        values = value[: self.layers] if isinstance(value, list) else [value] * self.layers
        if len(values) != self.layers or not all(isinstance(item, int) for item in values):
            raise self._invalid(key)
        return values

    def layer_types(self, key: str, period: int, marked: str) -> list[str]:
        """Return each layer's type, which is `marked` or full attention.

        The key has a flag for each layer, or a period at whose end a layer has full attention.
        """
        if isinstance(self.get(key), list):
            flags = self.per_layer(key)
        else:
            period = self.number(key, period, least=1)
            flags = [(index + 1) % period for index in range(self.layers)]
        return [marked if flag else "full_attention" for flag in flags]

    def has(self, tensor: str) -> bool:
        return tensor in self._header.tensors

    def rows(self, tensor: str) -> int:
        """Return the number of a matrix's rows, or 0 if the file has no such tensor."""
        found = self._header.tensors.get(tensor)
        return found.shape[0] if found else 0

    def floats(self, name: str) -> list[float] | None:
        """Take a small tensor that is really a setting out of the header, and return its values."""
        tensor = self._header.tensors.pop(name, None)
        if tensor is None:
            return None
        if tensor.dtype != "F32" or tensor.end - tensor.start > 65536:
            raise ModelError(f"{name} of {self._source.name} is not a short F32 vector; convert the model again")
        values: list[float] = np.frombuffer(self._source.peek(tensor.file, tensor.start, tensor.end), "<f4").tolist()
        return values

    def common(self) -> Json:
        """Return the settings that all architectures have."""
        embedding = self._header.tensors.get("token_embd.weight")
        if embedding is None:
            raise ModelError(f"{self._source.name} lacks the tensor token_embd.weight; name a whole model's file")
        self.number("context_length")  # raises if it is missing
        return {name: self.get(key) for key, name in _SETTINGS.items()} | {
            "vocab_size": embedding.shape[0],
            "num_hidden_layers": self.layers,
            "num_key_value_heads": self.get("attention.head_count_kv", self.get("attention.head_count")),
            "head_dim": self._head_dim(),
            "tie_word_embeddings": True,  # unless it has an LM head
            "sliding_window": None,
            "rope_parameters": self._rope(),
        }

    def experts(self) -> Json:
        return {
            "num_local_experts": self.number("expert_count"),
            "num_experts_per_tok": self.number("expert_used_count"),
            "moe_intermediate_size": self.number("expert_feed_forward_length"),
        }

    def scoring_func(self) -> object:
        """Return the function by which the router scores experts, if the file names one."""
        number = self.number("expert_gating_func", 0)
        return _GATING_FUNCTIONS.get(number, number or None)

    def swiglu_limit(self) -> object:
        """Return the limit on an expert's activation, which the file states for each layer and each kind of expert."""
        stated = [self.get(key) for key in ("swiglu_clamp_exp", "swiglu_clamp_shexp")]
        limits = {limit for each in stated for limit in (each[: self.layers] if isinstance(each, list) else [each])}
        if len(limits := limits - {None}) > 1:
            raise UnsupportedModelError(
                f"{self._source.name} sets {self._prefix}swiglu_clamp_exp to several limits, which is not supported; "
                "use a model with one"
            )
        return next(iter(limits), None)

    def refuse_unread(self) -> None:
        for key, value in self._header.metadata.items():
            is_setting = key.startswith(self._prefix) and not key.removeprefix(self._prefix).startswith(_NO_EFFECT)
            has_effect = is_setting or ".hadamard." in key
            if value and has_effect and key not in self._read:
                raise UnsupportedModelError(
                    f"{self._source.name} sets {key[:100]}, which is not supported; use a model without it"
                )

    def _head_dim(self) -> int:
        even_share = self.number("embedding_length") // self.number("attention.head_count", least=1)
        return self.number("attention.key_length", even_share, least=1)

    def _rope(self) -> Json:
        factor = self.get("rope.scaling.factor") or self.get("rope.scale_linear") or None
        head_dim = self._head_dim()
        kind = self.get("rope.scaling.type", "linear")
        stated = {name: self.get(key) for key, name in _ROPE.items() if self.get(key) is not None}
        return stated | {
            "rope_type": "default" if kind == "none" else kind,
            "factor": factor,
            "attention_factor": self._yarn_attention_factor(factor),
            "partial_rotary_factor": self.number("rope.dimension_count", head_dim) / head_dim,
            "frequency_factors": self.floats("rope_freqs.weight"),
        }

    def _yarn_attention_factor(self, factor: object) -> object:
        """The converter writes two settings to one key: `attention_factor`, and `attn_factor`, which has no effect.

        The latter is known by its value, which is meant to cancel YaRN's own factor.
        """
        value = self.get("rope.scaling.yarn_attn_factor")
        if isinstance(value, float) and isinstance(factor, float) and factor > 1:
            cancels_yarn = math.isclose(value * (1 + 0.1 * math.log(factor)), 1, rel_tol=1e-4)
            return None if cancels_yarn else value
        return value

    def _invalid(self, key: str) -> ModelError:
        return ModelError(f"{self._source.name} is damaged: {self._prefix}{key} is missing or wrong; convert it again")
