"""A checkpoint's settings and headers, checked against each other before any weight is fetched."""

import json
from dataclasses import dataclass, replace

from shardwright.api.slices import Slice, token_ids
from shardwright.api.spec import Precision
from shardwright.errors import ModelError
from shardwright.model import weight_layout
from shardwright.model.blueprint import Attention, Blueprint
from shardwright.model.formats.catalog import TensorCatalog
from shardwright.model.formats.gguf import read_gguf
from shardwright.model.formats.safetensors import find_tensors
from shardwright.model.formats.safetensors_names import SafetensorsCatalog
from shardwright.model.profile import Divisible, LayerProfile, ModelProfile, Sizes
from shardwright.model.registry import from_config, from_gguf
from shardwright.model.storage import F16, F32, FLOAT_TYPES, ModuleWeights, Transform, Weight, WeightRole, weights_of
from shardwright.model.tensor_parallel import slicing
from shardwright.quantity import MIB
from shardwright.records import Json
from shardwright.sources import Source

MAX_CONFIG_BYTES = 16 * MIB


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    settings: Json  # config.json, or a GGUF's keys
    blueprint: Blueprint
    embedding: ModuleWeights
    layers: list[ModuleWeights]
    head: ModuleWeights

    def weights(self, layers: range) -> list[Weight]:
        ends = [self.embedding] * (layers.start == 0) + [self.head] * (layers.stop == len(self.layers))
        return weights_of(*ends, *self.layers[layers.start : layers.stop])

    def sliced(self, own: Slice) -> "Checkpoint":
        """As one shard of a tensor-parallel group sees it."""
        pairs = [slicing.slice_layer(*pair, own) for pair in zip(self.blueprint.layers, self.layers, strict=True)]
        ids = token_ids(own.vocabulary, self.blueprint.vocab_size)
        return replace(
            self,
            blueprint=replace(self.blueprint, layers=tuple(layer for layer, _ in pairs)),
            embedding=slicing.slice_tables(self.embedding, ids),
            layers=[part for _, part in pairs],
            head=slicing.slice_tables(self.head, ids),
        )

    def profile(self) -> ModelProfile:
        embedding, head, weights = weights_of(self.embedding), weights_of(self.head), weights_of(*self.layers)
        return ModelProfile(
            layers=[self.layer_profile(index) for index in range(len(self.layers))],
            embedding=_sizes(embedding),
            head=_sizes(head),
            tied=_sizes([weight for weight in head if weight in embedding]),
            staging={precision: max(_staging(weight, precision) for weight in weights) for precision in Precision},
            working_bytes_per_token=F32.size(self.blueprint.working_values),
            vocab_size=self.blueprint.vocab_size,
            max_seq_len=self.blueprint.max_seq_len,
            link_bytes_per_token=F32.size(self.blueprint.link_width(0)),
            beside_embedding=sum(
                weight.size(Precision.FULL) for weight in embedding if weight.role is not WeightRole.TABLE
            ),
            beside_head=sum(weight.size(Precision.FULL) for weight in head if weight.role is not WeightRole.TABLE),
        )

    def layer_profile(self, index: int) -> LayerProfile:
        layer, part = self.blueprint.layers[index], self.layers[index]
        weights, mixer, idle = weights_of(part), layer.mixer, None
        seams = [slicing.heads_seam(layer, part), *slicing.feed_seams(part).values()]
        heads, *feed = (Divisible(units=seam.units, weights=_sizes(seam.weights(part))) for seam in seams)
        if experts := layer.experts:
            all_experts = _sizes([weight for weight in weights if weight.shape[2] > 1])
            idle = {key: size // experts.count * (experts.count - experts.used) for key, size in all_experts.items()}
        if isinstance(mixer, Attention):
            cached, window, state = 2 * mixer.key_width * (mixer.reads is None), mixer.window, 0
        else:
            cached, window, state = 0, None, sum(mixer.state_values)
        return LayerProfile(
            weights=_sizes(weights),
            idle=idle,
            cache_bytes_per_token=F16.size(cached),
            window=window,
            state_bytes=F32.size(state),
            can_start_shard=self.blueprint.can_cut(index),
            heads=heads,
            feed=feed,
            sums=3 if layer.mlp and layer.experts else 2,
        )


def _sizes(weights: list[Weight]) -> Sizes:
    return {precision: sum(weight.size(precision) for weight in weights) for precision in Precision}


def _staging(weight: Weight, precision: Precision) -> int:
    """One matrix is copied to interleave its rows, and twice to transpose it."""
    piece, experts = weight.pieces[0], weight.shape[2]
    if piece.form is Transform.TRANSPOSE:
        return 2 * piece.kind.size(piece.values // experts)
    quantized = weight.role is WeightRole.MATRIX and weight.held_as(precision).name not in FLOAT_TYPES
    return weight.size(precision) // experts if quantized else 0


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


def open_checkpoint(source: Source, vocabulary: bool = False) -> Checkpoint:
    """With `vocabulary`, a GGUF's settings include its tokenizer."""
    if source.file:
        header = read_gguf(source, source.file, vocabulary)
        raw, (settings, model) = header.metadata, from_gguf(source, header)
        catalog = TensorCatalog(source.name, header.tensors)
    else:
        config = read_json(source, "config.json")
        if config is None:
            raise ModelError(
                f"no model was found at {source.name}: there is no config.json; check spec.model.source and "
                ".revision, and for a GGUF add the file's name to the source"
            )
        raw, (settings, model) = config, from_config(source.name, config)
        catalog = SafetensorsCatalog(source.name, find_tensors(source), settings)
    embedding, head = (
        weight_layout.embedding(model, catalog),
        weight_layout.head(model, catalog, settings.tie_word_embeddings),
    )
    layers = [weight_layout.layer(model, catalog, index) for index in range(len(model.layers))]
    catalog.refuse_leftovers(len(layers))
    return Checkpoint(source, raw, model, embedding, layers, head)
