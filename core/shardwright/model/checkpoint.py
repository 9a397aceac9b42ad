"""A checkpoint's settings and headers, checked against each other before any weight is fetched."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardwright.api.slices import Slice, token_ids
from shardwright.api.spec import Precision
from shardwright.errors import ModelError
from shardwright.model import weight_layout
from shardwright.model.blueprint import Blueprint
from shardwright.model.formats import fp8, ollama
from shardwright.model.formats.catalog import TensorCatalog
from shardwright.model.formats.gguf import read_gguf
from shardwright.model.formats.json_files import MAX_CONFIG_BYTES, read_json
from shardwright.model.formats.safetensors import find_tensors, has_safetensors, pop_integers
from shardwright.model.formats.safetensors_names import SafetensorsCatalog
from shardwright.model.mtp import MtpLayer, find_mtp_layer
from shardwright.model.pooling import read_pooling
from shardwright.model.profile import Divisible, LayerProfile, ModelProfile
from shardwright.model.registry import from_config, from_gguf
from shardwright.model.settings import ModelSettings
from shardwright.model.storage import (
    F32,
    FLOAT_TYPES,
    ModuleWeights,
    Transform,
    Weight,
    WeightRole,
    total_sizes,
    weights_of,
)
from shardwright.model.tensor_parallel.slicing import SplitAxis, slice_vocabulary
from shardwright.quantity import MIB
from shardwright.records import Json, digest
from shardwright.sources import Source

_SAMPLE_BYTES = 256
_SAMPLED_PIECES = 8  # of a weight, which may have one for each of hundreds of experts
# What a gateway reads beside a safetensors checkpoint, and the largest size of each. Workers keep these for it.
TEXT_FILES = {
    "tokenizer.json": 128 * MIB,
    "tokenizer_config.json": MAX_CONFIG_BYTES,
    "special_tokens_map.json": MAX_CONFIG_BYTES,
    "generation_config.json": MAX_CONFIG_BYTES,
    "chat_template.jinja": MAX_CONFIG_BYTES,
    "chat_template.json": MAX_CONFIG_BYTES,
}


@dataclass(frozen=True)
class Checkpoint:
    """An opened model: its blueprint, and where in its files each weight is."""

    source: Source
    settings: Json  # config.json, or a GGUF's keys
    blueprint: Blueprint
    embedding: ModuleWeights
    layers: list[ModuleWeights]
    lm_head: ModuleWeights
    mtp: MtpLayer | None = None

    def sliced(self, rank_slice: Slice) -> "Checkpoint":
        """Return the checkpoint as one rank of a tensor-parallel group sees it."""
        pairs = zip(self.blueprint.layers, self.layers, strict=True)
        sliced = [layer.sliced(weights, rank_slice) for layer, weights in pairs]
        ids = token_ids(rank_slice.vocabulary, self.blueprint.vocab_size)
        return replace(
            self,
            blueprint=replace(self.blueprint, layers=tuple(layer for layer, _ in sliced)),
            embedding=slice_vocabulary(self.embedding, ids),
            layers=[weights for _, weights in sliced],
            lm_head=slice_vocabulary(self.lm_head, ids),
            mtp=None,
        )

    def fingerprint(self) -> str:
        """Return a digest of its settings and its weights as they are now, even if files were replaced in place.

        Without a commit, this goes by a few bytes from the middle of each tensor, since all would take minutes.
        """
        samples = defaultdict[str, list[range]](list)
        for weight in weights_of(self.embedding, *self.layers, self.lm_head):
            for piece in weight.pieces[:: math.ceil(len(weight.pieces) / _SAMPLED_PIECES)]:
                stored = piece.stored
                start = max((stored.start + stored.end - _SAMPLE_BYTES) // 2, stored.start)
                samples[stored.file].append(range(start, min(start + _SAMPLE_BYTES, stored.end)))
        return digest([repr(sorted(self.settings.items())), self.source.fingerprint(samples)])

    def profile(self) -> ModelProfile:
        embedding = weights_of(self.embedding)
        lm_head = weights_of(self.lm_head)
        in_layers = weights_of(*self.layers, self.mtp.weights if self.mtp else {})
        staging = {precision: max(_staging_bytes(weight, precision) for weight in in_layers) for precision in Precision}
        sparsities = {layer.mixer.sparsity for layer in self.blueprint.layers}
        return ModelProfile(
            layers=[self.layer_profile(index) for index in range(len(self.layers))],
            embedding=total_sizes(embedding),
            head=total_sizes(lm_head),
            tied=total_sizes([weight for weight in lm_head if weight in embedding]),
            staging=staging,
            working_bytes_per_token=F32.size(self.blueprint.working_values),
            vocab_size=self.blueprint.vocab_size,
            max_seq_len=self.blueprint.max_seq_len,
            default_seq_len=self.blueprint.default_seq_len,
            link_bytes_per_token=F32.size(max(map(self.blueprint.link_width, (0, 1)))),
            beside_embedding=_bytes_on_every_rank(embedding),
            beside_head=_bytes_on_every_rank(lm_head),
            sparse_bytes_per_page=sum(sparsity.context_bytes_per_page for sparsity in sparsities if sparsity),
            mtp=self._mtp_profile(),
        )

    def _mtp_profile(self) -> LayerProfile | None:
        if not self.mtp:
            return None
        extended = replace(self, blueprint=self.mtp.model, layers=[*self.layers, self.mtp.weights])
        return extended.layer_profile(self.mtp.index)

    def layer_profile(self, index: int) -> LayerProfile:
        layer, weights = self.blueprint.layers[index], self.layers[index]

        def divisible(axis: SplitAxis) -> Divisible:
            return Divisible(units=axis.units, weights=total_sizes(axis.weights(weights)), obstacle=axis.obstacle)

        experts = layer.feed_forward.routed_experts(weights)
        tables = [weight for weight in weights_of(weights) if weight.role is WeightRole.LOOKUP]
        return LayerProfile(
            weights=total_sizes(weights_of(weights)),
            experts=total_sizes(experts) if experts else None,
            idle=layer.feed_forward.idle_bytes(weights),
            lookup_table=total_sizes(tables) if tables else None,
            parameters=sum(math.prod(weight.shape) for weight in weights_of(weights)),
            cache_bytes_per_token=layer.mixer.cache_bytes_per_token(Precision.FULL),
            int8_cache_bytes_per_token=layer.mixer.cache_bytes_per_token(Precision.INT8),
            window=layer.mixer.window,
            state_bytes=layer.mixer.state_bytes,
            draft_bytes_per_token=F32.size(sum(layer.mixer.draft_input_sizes)),
            can_start_shard=self.blueprint.can_cut(index),
            reads_token_ids=layer.reads_token_ids,
            lacks_mixer=not layer.mixer.is_present,
            heads=divisible(layer.mixer.split_axis(weights)),
            feed=[divisible(axis) for axis in layer.feed_forward.split_axes(weights)],
            sums=layer.mixer.all_reduces + layer.feed_forward.all_reduces,
        )


def _bytes_on_every_rank(weights: list[Weight]) -> int:
    """Return the size of those weights of the embeddings or the LM head that are not split by vocabulary."""
    return sum(weight.size(Precision.FULL) for weight in weights if weight.role is not WeightRole.EMBEDDING)


def _staging_bytes(weight: Weight, precision: Precision) -> int:
    """One matrix is copied to interleave its rows, and twice to transpose it."""
    piece = weight.pieces[0]
    experts = weight.shape[2]
    if piece.transform is Transform.TRANSPOSE:
        return 2 * piece.kind.size(piece.values // piece.shape[0])
    is_quantized = weight.role is WeightRole.MATRIX and weight.held_as(precision).name not in FLOAT_TYPES
    return weight.size(precision) // experts if is_quantized else 0


def open_checkpoint(source: Source, vocabulary: bool = False) -> Checkpoint:
    """Read a model's settings and headers. With `vocabulary`, a GGUF's settings include its tokenizer."""
    raw_settings, settings, model, catalog = _read_headers(source, vocabulary)
    embedding = weight_layout.embedding(model, catalog)
    model = replace(model, pooling=read_pooling(source, raw_settings, model.hidden_size))
    lm_head = weight_layout.lm_head(model, catalog, settings.tie_word_embeddings)
    layers = [weight_layout.layer(model, catalog, index) for index in range(len(model.layers))]
    catalog.refuse_leftovers(len(layers))
    return Checkpoint(source, raw_settings, model, embedding, layers, lm_head, find_mtp_layer(settings, model, catalog))


class _Headers(NamedTuple):
    raw_settings: Json
    settings: ModelSettings
    model: Blueprint
    catalog: TensorCatalog


def _read_headers(source: Source, vocabulary: bool) -> _Headers:
    if not source.file:
        config = read_json(source, "config.json")
        try:
            return _read_safetensors_headers(source, config)
        except ModelError:
            # A repository of GGUF files may have a config.json too.
            if (config is not None and has_safetensors(source)) or not source.settle_on_gguf():
                raise
    assert source.file
    header = ollama.translated(source.name, read_gguf(source, source.file, vocabulary))
    settings, model = from_gguf(source, header)
    return _Headers(header.metadata, settings, model, TensorCatalog(source.name, header.tensors))


def _read_safetensors_headers(source: Source, config: Json | None) -> _Headers:
    if config is None:
        raise ModelError(
            f"no model was found at {source.name}: there is no config.json; check spec.model.source and "
            ".revision, and for a GGUF add the file's name to the source"
        )
    tensors = functools.cache(lambda: find_tensors(source))  # not before config.json has had its chance to be refused
    settings, model = from_config(source.name, config, lambda ending: pop_integers(source, tensors(), ending))
    fp8_blocks = fp8.block_sizes(fp8.scheme_of(config))
    catalog = SafetensorsCatalog(source.name, tensors(), settings, model, fp8_blocks)
    return _Headers(config, settings, model, catalog)
