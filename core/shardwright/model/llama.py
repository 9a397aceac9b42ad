"""The Llama architecture: its settings, and the weights that it needs."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from shardwright.model.storage import Part, Role, Weight

MAX_LAYERS = 512
Size = Annotated[int, Field(gt=0, le=2**24)]


class Rope(BaseModel):
    model_config = ConfigDict(frozen=True)

    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: Literal[1] = 1
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: Size = 8192

    def slowdowns(self, head_dim: int) -> list[float]:
        """By how much each rotary frequency is divided."""
        if self.rope_type != "llama3":
            return [self.factor if self.rope_type == "linear" else 1.0] * (head_dim // 2)
        slowdowns = []
        for index in range(0, head_dim, 2):
            turns = self.original_max_position_embeddings / (2 * math.pi * self.rope_theta ** (index / head_dim))
            kept = (turns - self.low_freq_factor) / max(self.high_freq_factor - self.low_freq_factor, 1e-9)
            kept = min(max(kept, 0.0), 1.0)
            slowdowns.append(1 / (kept + (1 - kept) / self.factor))
        return slowdowns


class Llama(BaseModel):
    """config.json. A Literal marks a setting whose other values would change the result and are not implemented."""

    model_config = ConfigDict(frozen=True)

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: int = Field(gt=0, le=MAX_LAYERS)
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    max_position_embeddings: Size = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope: Rope
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    rope_interleaved: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, raw: dict[str, Any]) -> dict[str, Any]:
        config = {key: value for key, value in raw.items() if value is not None}
        heads, width = config.get("num_attention_heads"), config.get("hidden_size")
        if isinstance(heads, int) and isinstance(width, int) and heads > 0:
            config = {"num_key_value_heads": heads, "head_dim": width // heads} | config
        # transformers 5 writes rope_parameters; before it, rope_scaling, and earlier still `type` inside that.
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if isinstance(rope, dict):
            outside = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
            rope = outside | {"rope_type": rope.get("type", "default")} | rope
        return config | {"rope": rope}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads, and head_dim even")
        return self

    @property
    def query_width(self) -> int:
        return self.num_attention_heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.num_key_value_heads * self.head_dim

    @property
    def working_values(self) -> int:
        """How many values are alive at once for one token inside a layer."""
        return 4 * self.hidden_size + max(3 * self.intermediate_size, 3 * self.query_width + 4 * self.key_width)

    def embedding(self) -> Part:
        return {"table": self._table("model.embed_tokens.weight")}

    def head(self) -> Part:
        table = self._table("model.embed_tokens.weight" if self.tie_word_embeddings else "lm_head.weight")
        return {"norm": self._norm("model.norm.weight"), "table": table}

    def layer(self, index: int) -> Part:
        prefix = f"model.layers.{index}"

        def matrix(module: str, columns: int, **rows: int) -> Weight:
            stacked = tuple((f"{prefix}.{module}.{name}_proj.weight", count) for name, count in rows.items())
            return Weight(Role.MATRIX, columns, stacked)

        width, inner = self.hidden_size, self.intermediate_size
        return {
            "attention_norm": self._norm(f"{prefix}.input_layernorm.weight"),
            "qkv": matrix("self_attn", width, q=self.query_width, k=self.key_width, v=self.key_width),
            "out": matrix("self_attn", self.query_width, o=width),
            "mlp_norm": self._norm(f"{prefix}.post_attention_layernorm.weight"),
            "gate_up": matrix("mlp", width, gate=inner, up=inner),
            "down": matrix("mlp", inner, down=width),
        }

    def _table(self, name: str) -> Weight:
        return Weight(Role.TABLE, self.hidden_size, ((name, self.vocab_size),))

    def _norm(self, name: str) -> Weight:
        return Weight(Role.VECTOR, self.hidden_size, ((name, 1),))
