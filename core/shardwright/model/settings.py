"""What the architectures' settings have in common. Each one's file says only how it differs."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from shardwright.model.blueprint import Blueprint, Layer
from shardwright.model.formats.gguf_keys import MAX_LAYERS, GgufKeys
from shardwright.model.layers.attention import Attention
from shardwright.model.layers.mlp import Mlp
from shardwright.model.layers.moe import MixtureOfExperts
from shardwright.model.rope import Positive, RopeSettings
from shardwright.records import Json

Size = Annotated[int, Field(gt=0, le=2**24)]
HeadDim = Annotated[int, Field(gt=0, le=1024)]
FULL, SLIDING = "full_attention", "sliding_attention"


class UnsupportedSettingError(Exception):
    """A setting whose value is not implemented. Its arguments are the setting's name and that value."""


class ModelSettings(BaseModel):
    """The settings in a model's config.json, with the defaults of transformers.

    A Literal marks a setting whose other values would change the result and are not implemented.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)  # a process needs those of one architecture

    title: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    classes: ClassVar[tuple[str, ...]]  # of transformers
    gguf_names: ClassVar[tuple[str, ...]]
    known_layer_types: ClassVar[tuple[str, ...]] = (FULL,)
    default_rope: ClassVar[Json] = {"rope_theta": 10000.0}
    supports_partial_rotary: ClassVar[bool] = False
    supports_query_growth: ClassVar[bool] = False
    rope_interleaved_in_gguf: ClassVar[bool] = False  # the converter reorders the rows of queries and keys
    norms_around_zero: ClassVar[bool] = False  # safetensors has the weights of norms less one
    experts_transposed: ClassVar[bool] = False  # in safetensors as published, unless they are MXFP4
    settings_in_tensors: ClassVar[dict[str, str]] = {}  # with the end of the name that each has in safetensors

    is_gguf: bool = False
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: int = Field(gt=0, le=MAX_LAYERS)
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: HeadDim | None = None
    max_position_embeddings: Size = 32768
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    sliding_window: Size | None = None
    layer_types: list[str] | None = None
    per_layer_config: dict[int, Json] = {}
    rope: RopeSettings
    hidden_act: Literal["silu"] = "silu"
    is_causal: Literal[True] = True
    rope_interleaved: Literal[False] = False

    @classmethod
    def describes_gguf(cls, keys: GgufKeys) -> bool:
        """Return whether a GGUF with one of its `gguf_names` is of this architecture. Some share a name."""
        return True

    @classmethod
    def from_gguf(cls, keys: GgufKeys) -> Json:
        """Return the config.json that a GGUF's keys stand for."""
        return keys.common()

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, raw: Json) -> Json:
        given = {key: value for key, value in raw.items() if value is not None or key == "sliding_window"}
        return given | cls.gather_ropes(given)

    @classmethod
    def gather_ropes(cls, given: Json) -> Json:
        """Collect the RoPE settings.

        transformers 5 writes rope_parameters. Before it there was rope_scaling, with the rest outside.
        """
        outside = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
        inside = given.get("rope_scaling") or given.get("rope_parameters") or {}
        return {"rope": merged(cls.default_rope, {key: given[key] for key in outside if key in given}, inside)}

    def blueprint(self) -> Blueprint:
        """Describe the model. Raises UnsupportedSettingError, or ValueError for settings that contradict each other."""
        self.check()
        layers = tuple(self.layer(index) for index in range(self.num_hidden_layers))
        for layer in layers:
            layer.mixer.check()
            layer.feed_forward.check()
        context = self.rope.context(self.max_position_embeddings)
        return Blueprint(self.vocab_size, self.hidden_size, context, self.rms_norm_eps, layers)

    def check(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have one entry for each layer")
        if unknown := sorted(set(self.layer_types or ()) - set(self.known_layer_types)):
            raise UnsupportedSettingError("layer_types", unknown[0])
        if not self.supports_partial_rotary and self.rope.partial_rotary_factor != 1:
            raise UnsupportedSettingError("partial_rotary_factor", self.rope.partial_rotary_factor)
        if not self.supports_query_growth and self.rope.llama_4_scaling_beta:
            raise UnsupportedSettingError("llama_4_scaling_beta", self.rope.llama_4_scaling_beta)
        for changes in self.per_layer_config.values():
            if unknown := sorted(changes.keys() - self.varying_settings()):
                raise UnsupportedSettingError("per_layer_config", unknown[0])

    def varying_settings(self) -> set[str]:
        """Return the settings that per_layer_config may change."""
        return set()

    def layer(self, index: int) -> Layer:
        return Layer(self.attention(index), Mlp(self.intermediate_size))

    def layer_type(self, index: int) -> str:
        return self.layer_types[index] if self.layer_types else self.default_layer_type(index)

    def default_layer_type(self, index: int) -> str:
        """Return a layer's type for a config that has no layer_types."""
        return FULL

    def rope_settings(self, index: int) -> RopeSettings:
        return self.rope

    def head_sizes(self, index: int) -> tuple[int, int]:
        """Return the number of KV heads in a layer, and the size of each head."""
        kv_heads = self.num_key_value_heads or self.num_attention_heads
        head_dim = self.head_dim or min(self.hidden_size // self.num_attention_heads, 1024)
        return kv_heads, head_dim

    def attention(self, index: int) -> Attention:
        kv_heads, head_dim = self.head_sizes(index)
        interleaved = self.is_gguf and self.rope_interleaved_in_gguf
        rope = self.rope_settings(index).rope(head_dim, self.max_position_embeddings, interleaved)
        return Attention(
            heads=self.num_attention_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rope=rope,
            window=self.sliding_window if self.layer_type(index) == SLIDING else None,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
        )


class WithExperts(BaseModel):
    """The settings that architectures with a mixture of experts have in common."""

    num_local_experts: int = Field(gt=0, le=4096)
    num_experts_per_tok: Size

    @model_validator(mode="before")
    @classmethod
    def _any_name(cls, raw: Json) -> Json:
        return {"num_local_experts": raw.get("num_experts", raw.get("n_routed_experts"))} | raw

    def moe(self, intermediate_size: int) -> MixtureOfExperts:
        return MixtureOfExperts(self.num_local_experts, self.num_experts_per_tok, intermediate_size)


def merged(*settings: Any) -> Any:
    """Merge mappings, so that the later win and None changes nothing.

    What is no mapping comes through as it is, for validation to name.
    """
    stray = next((item for item in settings if not isinstance(item, dict)), None)
    if stray:
        return stray
    mappings = (item for item in settings if isinstance(item, dict))
    return {key: value for mapping in mappings for key, value in mapping.items() if value is not None}
