"""The one place that pairs each kind in `shardwright.model.layers` with the module that runs it."""

from collections.abc import Callable
from typing import Any

from shardwright.model.layers.absent import NoFeedForward, NoMixer
from shardwright.model.layers.attention import Attention
from shardwright.model.layers.base import FeedForward, Mixer
from shardwright.model.layers.compressed_attention import CompressedAttention
from shardwright.model.layers.gated_delta_net import GatedDeltaNet
from shardwright.model.layers.indexed_attention import IndexedAttention
from shardwright.model.layers.indexed_latent_attention import IndexedLatentAttention
from shardwright.model.layers.kimi_delta import KimiDeltaAttention
from shardwright.model.layers.latent_attention import LatentAttention
from shardwright.model.layers.mamba2 import Mamba2
from shardwright.model.layers.mlp import Mlp
from shardwright.model.layers.moe import MixtureOfExperts, MlpBesideExperts
from shardwright.model.layers.streams.base import HyperConnection
from shardwright.model.layers.streams.gated import GatedResidual
from shardwright.model.layers.streams.manifold import ManifoldHyperConnection
from shardwright.model.layers.streams.ngram_embedding import WithNgramEmbedding
from shardwright_worker.layers.absent import NoFeedForwardModule, NoMixerModule
from shardwright_worker.layers.attention import AttentionModule
from shardwright_worker.layers.base import FeedForwardModule, MixerModule
from shardwright_worker.layers.gated_delta_net import GatedDeltaNetModule
from shardwright_worker.layers.kimi_delta import KimiDeltaModule
from shardwright_worker.layers.latent_attention import LatentAttentionModule
from shardwright_worker.layers.mamba2 import Mamba2Module
from shardwright_worker.layers.mlp import MlpModule
from shardwright_worker.layers.moe import MlpBesideExpertsModule, MoeModule
from shardwright_worker.layers.sparse.compressed_attention import CompressedAttentionModule
from shardwright_worker.layers.sparse.indexed_attention import IndexedAttentionModule
from shardwright_worker.layers.sparse.indexed_latent_attention import IndexedLatentAttentionModule
from shardwright_worker.layers.streams.base import HyperConnectionModule
from shardwright_worker.layers.streams.gated import GatedResidualModule
from shardwright_worker.layers.streams.manifold import ManifoldHyperConnectionModule
from shardwright_worker.layers.streams.ngram_embedding import NgramEmbeddingModule

MIXERS: dict[type[Mixer], Callable[[Any], MixerModule]] = {
    Attention: AttentionModule,
    LatentAttention: LatentAttentionModule,
    GatedDeltaNet: GatedDeltaNetModule,
    CompressedAttention: CompressedAttentionModule,
    IndexedAttention: IndexedAttentionModule,
    WithNgramEmbedding: NgramEmbeddingModule,
    IndexedLatentAttention: IndexedLatentAttentionModule,
    KimiDeltaAttention: KimiDeltaModule,
    Mamba2: Mamba2Module,
    NoMixer: lambda _: NoMixerModule(),
}
FEED_FORWARDS: dict[type[FeedForward], Callable[[Any], FeedForwardModule]] = {
    Mlp: MlpModule,
    MixtureOfExperts: MoeModule,
    MlpBesideExperts: MlpBesideExpertsModule,
    NoFeedForward: lambda _: NoFeedForwardModule(),
}
HYPER_CONNECTIONS: dict[type[HyperConnection], Callable[[Any], HyperConnectionModule]] = {
    GatedResidual: GatedResidualModule,
    ManifoldHyperConnection: ManifoldHyperConnectionModule,
}


def mixer_module(mixer: Mixer) -> MixerModule:
    return MIXERS[type(mixer)](mixer)


def feed_forward_module(feed_forward: FeedForward) -> FeedForwardModule:
    return FEED_FORWARDS[type(feed_forward)](feed_forward)


def hyper_connection_module(connection: HyperConnection) -> HyperConnectionModule:
    return HYPER_CONNECTIONS[type(connection)](connection)
