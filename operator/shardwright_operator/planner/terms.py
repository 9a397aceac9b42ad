"""The terms that a layout is sought on, and the order in which they give way when memory is short."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from shardwright.api.spec import CachePrecision, ExpertPlacement, Mode, Precision, Spec
from shardwright.model.profile import ModelProfile

AMPLE_CONTEXT, SHORT_CONTEXT, SHORTEST_CONTEXT = 32768, 8192, 4096


class CpuUse(Enum):
    """Which layers may go on devices that are no GPUs."""

    NONE = auto()
    FEWEST = auto()
    ANY = auto()  # as the strategy likes, where the model is mostly on CPUs anyway


@dataclass(frozen=True)
class Terms:
    """How much a plan must hold, and what it may give up for that."""

    max_seq_len: int
    cache_tokens: int
    cache_precision: Precision
    lowest_weights: Precision
    experts_in_ram: bool = False
    cpus: CpuUse = CpuUse.ANY
    beside_gpus: bool = False  # whether whole layers may go to the RAM of GPU nodes too
    checkpoints: int = 0  # they take only memory that is left over, so this is set last

    def with_context(self, tokens: int) -> "Terms":
        return self if tokens == self.max_seq_len else replace(self, max_seq_len=tokens, cache_tokens=tokens)


def best_terms(spec: Spec, profile: ModelProfile) -> Terms:
    """Returns the terms on which nothing has given way."""
    longest = profile.default_seq_len or profile.max_seq_len
    context = spec.model.max_seq_len or min(longest, spec.cache_tokens or longest)
    cache = Precision.INT8 if spec.quantization.cache is CachePrecision.INT8 else Precision.FULL
    return Terms(context, spec.cache_tokens or context, cache, spec.quantization.preferred)


def is_context_free(spec: Spec) -> bool:
    """With cacheTokens given, a shorter context would save nothing."""
    return not (spec.model.max_seq_len or spec.cache_tokens)


def may_keep_experts_in_ram(spec: Spec, profile: ModelProfile) -> bool:
    is_allowed = spec.placement.experts_in_ram is ExpertPlacement.AUTO and spec.parallelism.mode is Mode.PIPELINE
    return is_allowed and profile.has_experts


def giving_way(spec: Spec, profile: ModelProfile, kept_context: int = 0, cpus: CpuUse = CpuUse.NONE) -> list[Terms]:
    """Returns ever humbler terms, each with one more step taken in full. None has less than `kept_context`."""

    def shortened(terms: Terms, tokens: int) -> Terms:
        tokens = min(terms.max_seq_len, max(tokens, kept_context))
        return terms.with_context(tokens) if is_context_free(spec) else terms

    def steps() -> Iterator[Terms]:
        quantization = spec.quantization
        yield (terms := replace(best_terms(spec, profile), cpus=cpus))
        yield (terms := shortened(terms, AMPLE_CONTEXT))
        saves_memory = any(layer.cache_bytes(Precision.INT8) < layer.cache_bytes_per_token for layer in profile.layers)
        if quantization.cache is CachePrecision.AUTO and quantization.minimum is not Precision.FULL and saves_memory:
            yield (terms := replace(terms, cache_precision=Precision.INT8))
        if profile.is_float and Precision.INT8 in quantization.allowed:
            yield (terms := replace(terms, lowest_weights=Precision.INT8))
        if may_keep_experts_in_ram(spec, profile):
            yield (terms := replace(terms, experts_in_ram=True))
        yield (terms := shortened(terms, SHORT_CONTEXT))
        yield (terms := replace(terms, lowest_weights=quantization.minimum))
        yield (terms := shortened(terms, SHORTEST_CONTEXT))
        if cpus is CpuUse.NONE:
            yield replace(terms, cpus=CpuUse.FEWEST)

    return list(dict.fromkeys(steps()))


def may_go_beside_gpus(spec: Spec) -> bool:
    """A nodeSelector keeps a model on GPUs, and a shard count says by itself how many shards go beside them."""
    placement = spec.placement
    is_ruled_out = placement.node_selector or placement.experts_in_ram is ExpertPlacement.NEVER or spec.shard_count
    return spec.parallelism.mode is Mode.PIPELINE and not is_ruled_out
