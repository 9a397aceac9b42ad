"""Every way to stretch rotary positions comes down to a slowdown for each frequency, and a gain."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from shardwright.model.blueprint import Rope

Positive = Annotated[float, Field(gt=0, le=1e38)]
_NEVER_TURNS = 1e30
# With text alone, the three axes of a multimodal position are equal.
_NO_EFFECT = ("type", "finetuned", "mrope_section", "mrope_interleaved")


class RopeSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    # `dynamic` only differs beyond the model's own context, which is never served.
    rope_type: Literal["default", "dynamic", "linear", "llama3", "yarn", "longrope", "proportional"] = "default"
    rope_theta: float = Field(gt=1, le=1e38)
    partial_rotary_factor: float = Field(1, gt=0, le=1)
    factor: Positive | None = None
    original_max_position_embeddings: int | None = Field(None, gt=1, le=2**24)
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: float = Field(0, ge=0, le=1e3)
    mscale_all_dim: float = Field(0, ge=0, le=1e3)
    short_factor: list[Positive] | None = None
    long_factor: list[Positive] | None = None
    slowdowns: list[Positive] | None = None  # a GGUF has some scalings worked out, as a tensor

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        given = {key: value for key, value in raw.items() if value is not None and key not in _NO_EFFECT}
        return {"rope_type": raw.get("type") or "default"} | given

    def context(self, stated: int) -> int:
        """Models' cards have users add YaRN to a config and leave its stated length."""
        if self.rope_type == "yarn" and self.factor and self.original_max_position_embeddings:
            return max(stated, min(int(self.factor * self.original_max_position_embeddings), 2**24))
        return stated

    def rope(self, head_dim: int, context: int, neighbours: bool) -> Rope:
        turning = int(head_dim * self.partial_rotary_factor + 1e-6)
        dims = head_dim if self.rope_type == "proportional" else turning
        if not dims or dims % 2:
            raise ValueError("the rotary part of head_dim must be even")
        original = self.original_max_position_embeddings or context
        factor = self.factor or (context / original if self.rope_type in ("yarn", "longrope") else 1)
        slowdowns, gain, long = np.ones(dims // 2), 1.0, None
        match self.rope_type:
            case "linear" | "proportional":
                slowdowns *= factor
                slowdowns[turning // 2 :] = _NEVER_TURNS
            case "llama3":
                turns = original / (2 * math.pi * self.rope_theta ** (np.arange(0, dims, 2) / dims))
                band = max(self.high_freq_factor - self.low_freq_factor, 1e-9)
                slowdowns = _blend(1 - (turns - self.low_freq_factor) / band, factor)
            case "yarn":
                slowdowns, gain = _blend(self._yarn_ramp(dims, original), factor), self._yarn_gain(factor)
            case "longrope":
                slowdowns = _one_each("short_factor", self.short_factor, dims)
                long = original, tuple(_one_each("long_factor", self.long_factor, dims).tolist())
                gain = self.attention_factor or math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
        if self.slowdowns:
            slowdowns = slowdowns * _one_each("rope_freqs", self.slowdowns, dims)
        return Rope(self.rope_theta, tuple(slowdowns.tolist()), gain, neighbours, long)

    def _yarn_ramp(self, dims: int, original: int) -> NDArray[np.float64]:
        low, high = (
            dims / 2 * math.log(original / (2 * math.pi * turns), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dims - 1)
        return (np.arange(dims // 2, dtype=np.float64) - low) / (high - low or 0.001)

    def _yarn_gain(self, factor: float) -> float:
        growth = 0.1 * math.log(max(factor, 1))
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return self.attention_factor or 1 + growth


def _blend(stretched: NDArray[np.float64], factor: float) -> NDArray[np.float64]:
    """From a frequency as it is, at 0, to one slowed by `factor`, at 1."""
    stretched = stretched.clip(0, 1)
    return 1 / (1 - stretched + stretched / factor)


def _one_each(name: str, values: list[float] | None, dims: int) -> NDArray[np.float64]:
    if values is None or len(values) != dims // 2:
        raise ValueError(f"{name} must have {dims // 2} values")
    return np.array(values)
