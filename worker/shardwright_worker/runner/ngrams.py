"""Looking up each token's n-gram embedding, outside any graph, since the table is in host RAM."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shardwright.model.layers.streams.ngram_embedding import NgramHash, WithNgramEmbedding
from shardwright.model.storage import F32, I32
from shardwright_worker import ggml
from shardwright_worker.kv_cache.padding import PaddedBatch
from shardwright_worker.layers.builder import NgramInputs
from shardwright_worker.layers.streams.ngram_embedding import ID_STATE
from shardwright_worker.loading.weights import EmbeddingTable


class NgramLookup:
    """What fills a graph's inputs for the layer that has an n-gram embedding.

    A request's last ids are part of that layer's recurrent state, so checkpoints and the KV store keep them with the
    rest. Each is held plus one there, since a new state is zeros.
    """

    def __init__(self, layer: WithNgramEmbedding, table: EmbeddingTable, state: list[ggml.Tensor]) -> None:
        self._layer = layer
        self._table = table
        self._last_ids = state[ID_STATE]
        self.input_bytes_per_token = F32.size(layer.embedding_size) + I32.size(layer.conv_reach)

    def input_shapes(self, batch: PaddedBatch) -> ggml.InputShapes:
        return {
            "ngram_embeddings": (F32, (self._layer.embedding_size, batch.layout.rows)),
            "ngram_newest_rows": (I32, (self._layer.conv_reach * len(batch.entries),)),
        }

    def bind(self, inputs: ggml.InputTensors) -> NgramInputs:
        return NgramInputs(inputs["ngram_embeddings"], inputs["ngram_newest_rows"])

    def fill(self, batch: PaddedBatch, ids: NDArray[np.int32], inputs: ggml.InputArrays) -> None:
        """Write the inputs for a batch whose tokens have these ids, and note the last of them in each slot."""
        embeddings, reach = inputs["ngram_embeddings"], self._layer.conv_reach
        newest_rows = inputs["ngram_newest_rows"].reshape(-1, reach)
        windows, first = [], 0
        for entry, row in batch.with_rows():  # it is the only entry, or each has one row
            windows.append(self._windows(entry.table.slot, ids[first : first + entry.tokens]))
            first += entry.tokens
            start = row * (reach + 1) + entry.tokens
            newest_rows[row] = range(start, start + reach)
        rows = _table_rows(self._layer.hash, np.concatenate(windows))
        found = self._table.look_up(rows.ravel()).reshape(len(ids), -1)
        embeddings[len(ids) :] = found[0]  # padding is a copy of the first token
        embeddings[batch.rows_of_tokens()] = found

    def _windows(self, slot: int, ids: NDArray[np.int32]) -> NDArray[np.int64]:
        """Return for each token its id, and those of the tokens before it, the nearest first. -1 stands for none."""
        earlier = np.empty(self._layer.hash.earlier_tokens, np.float32)
        ggml.read(self._last_ids, earlier, slot * earlier.nbytes)
        history = np.concatenate([earlier.astype(np.int64) - 1, ids])
        ggml.write(self._last_ids, (history[len(ids) :] + 1).astype(np.float32), slot * earlier.nbytes)
        return sliding_window_view(history, len(earlier) + 1)[:, ::-1]


def _table_rows(ngram_hash: NgramHash, windows: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return each head's row of the table for each token."""
    eos = ngram_hash.eos_token_id
    earlier = windows[:, 1:]
    is_cut_off = np.logical_or.accumulate((earlier < 0) | (earlier == eos), axis=1)
    ids = np.concatenate([windows[:, :1], np.where(is_cut_off, eos, earlier)], axis=1)
    hashes = np.bitwise_xor.accumulate(ids * np.array(ngram_hash.multipliers), axis=1)[:, 1:]
    by_head = hashes.repeat(len(ngram_hash.head_rows) // ngram_hash.earlier_tokens, axis=1)
    rows: NDArray[np.int64] = by_head % np.array(ngram_hash.head_rows) + np.array(ngram_hash.head_offsets)
    return rows
