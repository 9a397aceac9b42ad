"""The graph of sparse attention: pooling groups, scoring entries, and attending to what each token has picked.

Scores grow with the context, and gathered keys are large, so both are made for a tile of rows at a time. ggml gives
each tile the memory that the one before has freed, and `Sparsity` counts one.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shardwright.api.capacity import ShardCapacity
from shardwright.model.layers.sparsity import ATTENTION_TILES, SCORE_TILES, TOKENS_PER_GATHER, Sparsity
from shardwright.model.storage import F16, F32, I32, TensorType
from shardwright_worker.ggml import AttentionShape, Graph, InputTensors, Tensor
from shardwright_worker.kv_cache.backends.base import write_cells
from shardwright_worker.layers.base import CacheAccess, SparseAccess, StateSpec

_LARGEST_SCORE = 1e30


@dataclass(frozen=True)
class PickedAccess:
    """The back end within one graph. Layers reach their KV cache only through `of_layer`.

    In each family with sparse attention, every layer that attends is sparse, so none calls `write` or `attend` here.
    """

    graph: Graph
    capacity: ShardCapacity
    inputs: InputTensors
    rows: int
    is_gpu: bool
    longest_list: Callable[[Sparsity], int]

    def of_layer(self, spec: StateSpec, entries: list[Tensor], recurrent: list[Tensor]) -> SparseAccess:
        return _LayerAccess(self, spec, entries, recurrent)

    def write(self, shape: AttentionShape, kv_cache: list[Tensor], *rows: Tensor) -> None:
        raise TypeError("a model cannot mix dense and sparse attention")

    def attend(self, shape: AttentionShape, kv_cache: list[Tensor], queries: Tensor, sinks: Tensor | None) -> Tensor:
        raise TypeError("a model cannot mix dense and sparse attention")


class _LayerAccess:
    def __init__(self, step: PickedAccess, spec: StateSpec, entries: list[Tensor], recurrent: list[Tensor]) -> None:
        assert spec.sparsity
        assert spec.attention
        self._step, self._graph, self._rows = step, step.graph, step.rows
        self._sparsity, self._shape = spec.sparsity, spec.attention
        self._entries, self._recurrent = entries, recurrent
        self._slots = step.inputs["slots"]
        self._requests = step.graph.shape(self._slots)[0]
        self._tokens = step.rows // self._requests  # of each request
        self.inputs = {
            name[0]: tensor for name, tensor in step.inputs.items() if isinstance(name, tuple) and spec.sparsity in name
        }
        self._length = step.graph.shape(self.inputs["entries"])[0] if spec.sparsity.ratio else 0

    @property
    def group_count(self) -> int:
        return math.prod(self._graph.shape(self.inputs["group_positions"]))

    @property
    def group_positions(self) -> Tensor:
        return self._graph.reshape(self.inputs["group_positions"], self.group_count)

    def groups(self, number: int, x: Tensor) -> Tensor:
        graph, size = self._graph, self._sparsity.pooled[number]
        history = self._history(self._recurrent[number], x, size, self.inputs["pooled_kept"])
        members = graph.get_rows(history, self.inputs["members"])
        return graph.reshape(members, size, self._sparsity.span, self.group_count)

    def pool(self, values: Tensor, gates: Tensor | None) -> Tensor:
        graph, span, size = self._graph, self._sparsity.span, self._graph.shape(values)[0]
        by_channel = graph.cont(graph.permute(values, 1, 0, 2))
        if gates is None:
            weighted = graph.scale(by_channel, 1 / span)
        else:
            mask = graph.reshape(self.inputs["member_mask"], span, 1, self.group_count)
            weighted = graph.mul(by_channel, graph.soft_max(graph.add(graph.cont(graph.permute(gates, 1, 0, 2)), mask)))
        return graph.reshape(graph.sum_rows(weighted), size, 1, self.group_count)

    def pick(self, keys: Tensor, queries: Tensor, weights: Tensor | None) -> Tensor:
        graph, length = self._graph, self._length
        size, heads = graph.shape(queries)[:2]
        self._write_entries(self._entries[0], keys)
        queries = graph.cont(queries)
        weights = graph.cont(weights) if weights else graph.scale_bias(graph.sum_rows(queries), 0, 1)
        count = min(self._sparsity.picks, length)
        picks = []
        for requests in self._request_tiles():
            listed = self._part(self.inputs["entries"], length, requests, I32)
            own_keys = graph.reshape(graph.copy_rows(self._entries[0], F16, listed), size, 1, length, len(requests))
            rows = range(requests.start * self._tokens, requests.stop * self._tokens)
            for tile in self._tiles(rows, SCORE_TILES) if self._tokens > 1 else [rows]:
                tokens = len(tile) // len(requests)
                scores = graph.lightning_indexer(
                    graph.reshape(self._part(queries, size * heads, tile), size, heads, tokens, len(requests)),
                    own_keys,
                    graph.reshape(graph.cont(self._part(weights, heads, tile)), heads, tokens, 1, len(requests)),
                    graph.reshape(self._part(self.inputs["mask"], length, tile, F16), length, tokens, 1, len(requests)),
                )
                # The picks are used as indices, so the sort must never meet NaN. Clamping makes it a number.
                scores = graph.clamp(graph.reshape(scores, length, len(tile)), -_LARGEST_SCORE, _LARGEST_SCORE)
                picks.append(graph.top_k(scores, count))
        return graph.build_forward_expand(self._joined(picks, axis=1))

    def over_tokens(self, picks: Tensor) -> CacheAccess:
        return _PickedTokens(self._graph, self, picks)

    def attend_tokens(self, kv_cache: list[Tensor], queries: Tensor, picks: Tensor, sinks: Tensor | None) -> Tensor:
        graph, shape = self._graph, self._shape
        picked = self._look_up(self.inputs["cells"], picks, self._sparsity.ratio)
        near = graph.reshape(self.inputs["near"], graph.shape(self.inputs["near"])[0], self._rows)
        cells = graph.concat(picked, near)
        count = graph.shape(cells)[0]
        # A CPU would add up F16 values in F16. And an odd number of Q8_0 blocks cannot be copied in words.
        keeps_type = self._step.is_gpu and shape.cache_type.size(shape.kv_size) % I32.size(1) == 0
        kind = shape.cache_type if keeps_type else F32

        def gather(tile: range) -> list[Tensor]:
            listed = self._part(cells, count, tile, I32)
            return [
                graph.copy_rows(cached, kind, listed) if keeps_type else graph.get_rows(cached, listed)
                for cached in kv_cache
            ]

        return self._attend_lists(queries, gather, kind, self._list_mask(picks, self._sparsity.ratio), sinks)

    def attend_entries(
        self, queries: Tensor, recent: Tensor, entries: Tensor | None, picks: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        graph, size = self._graph, self._sparsity.head_dim
        history = self._history(self._recurrent[-1], recent, size, self.inputs["window_kept"])
        if entries:
            self._write_entries(self._entries[-1], entries)
        if picks is None:
            return self._attend_all(queries, history, sinks)
        picked = self._look_up(self.inputs["entries"], picks, 1)
        count, near_count = graph.shape(picked)[0], graph.shape(self.inputs["near"])[0]
        histories = graph.reshape(history, size, graph.shape(history)[1] * self._requests)

        def gather(tile: range) -> list[Tensor]:
            far = graph.get_rows(self._entries[-1], graph.cont(self._part(picked, count, tile, I32)))
            near = graph.get_rows(histories, graph.cont(self._part(self.inputs["near"], near_count, tile, I32)))
            both = graph.concat(
                graph.reshape(far, size, count, len(tile)), graph.reshape(near, size, near_count, len(tile)), axis=1
            )
            return [self._narrowed(both)]

        return self._attend_lists(queries, gather, self._narrow_type, self._list_mask(picks, 1), sinks)

    def _attend_all(self, queries: Tensor, history: Tensor, sinks: Tensor | None) -> Tensor:
        """Attend to the window and to every entry. A request's tokens then share one copy of those."""
        graph, size, tokens = self._graph, self._sparsity.head_dim, self._tokens
        kept, count = graph.shape(history)[1], graph.shape(self.inputs["mask"])[0]
        attended = []
        for requests in self._request_tiles():
            keys = graph.reshape(self._part(history, size * kept, requests), size, kept, len(requests))
            if self._length:
                far = graph.get_rows(self._entries[-1], self._part(self.inputs["entries"], self._length, requests, I32))
                keys = graph.concat(keys, graph.reshape(far, size, self._length, len(requests)), axis=1)
            keys = self._narrowed(graph.pad_rows(keys, count - kept - self._length))
            rows = range(requests.start * tokens, requests.stop * tokens)
            attended.append(self._attend(queries, [keys], self._narrow_type, self.inputs["mask"], rows, tokens, sinks))
        return self._joined(attended, axis=2)

    def _attend_lists(
        self,
        queries: Tensor,
        gather: Callable[[range], list[Tensor]],
        kind: TensorType,
        mask: Tensor,
        sinks: Tensor | None,
    ) -> Tensor:
        """Attend each row to keys and values of its own."""
        tiles = self._tiles(range(self._rows), ATTENTION_TILES)
        return self._joined([self._attend(queries, gather(tile), kind, mask, tile, 1, sinks) for tile in tiles], axis=2)

    def _attend(
        self,
        queries: Tensor,
        gathered: list[Tensor],
        kind: TensorType,
        mask: Tensor,
        rows: range,
        tokens: int,
        sinks: Tensor | None,
    ) -> Tensor:
        """Attend these rows. `gathered` has a list of cells for every so many tokens."""
        graph, shape = self._graph, self._shape
        count, lists = graph.shape(mask)[0], len(rows) // tokens
        strides = shape.kv_size, shape.head_dim, shape.kv_size * count
        keys, values = (
            graph.view(cells, (size, count, shape.kv_heads, lists), strides, kind=kind)
            for cells, size in shape.keys_and_values(gathered)
        )
        strides = shape.query_size, shape.head_dim, shape.query_size * tokens
        own = graph.view(queries, (shape.head_dim, tokens, shape.heads, lists), strides, rows.start * shape.query_size)
        strides = count, count * tokens, count * tokens
        own_mask = graph.view(mask, (count, tokens, 1, lists), strides, rows.start * count, F16)
        attended = graph.flash_attn_ext(own, keys, values, own_mask, shape.scale, sinks)
        return graph.reshape(attended, shape.value_dim, shape.heads, len(rows))

    def _history(self, states: Tensor, x: Tensor, size: int, kept_rows: Tensor) -> Tensor:
        """Return each request's last rows and then its new ones, and keep the newest for the next step."""
        graph, requests, kept = self._graph, self._requests, self._graph.shape(kept_rows)[0]
        past = graph.reshape(graph.get_rows(states, self._slots), size, kept, requests)
        history = graph.concat(past, graph.reshape(graph.cont(x), size, self._tokens, requests), axis=1)
        graph.set_rows(states, graph.reshape(graph.get_rows(history, kept_rows), size * kept, requests), self._slots)
        return history

    def _write_entries(self, cached: Tensor, entries: Tensor) -> None:
        graph, count = self._graph, self.group_count
        rows = graph.reshape(graph.cont(entries), graph.shape(cached)[0], count)
        graph.set_rows(cached, rows, graph.reshape(self.inputs["written_entries"], count))

    def _look_up(self, table: Tensor, picks: Tensor, each: int) -> Tensor:
        """Return what each row's picks stand for, in a table with so many numbers for each entry of each request."""
        graph, count = self._graph, self._graph.shape(picks)[0]
        by_request = graph.reshape(picks, count * self._tokens, self._requests)
        found = graph.get_rows(graph.reshape(table, each, self._length, self._requests), by_request)
        return graph.reshape(found, each * count, self._rows)

    def _list_mask(self, picks: Tensor, each: int) -> Tensor:
        """Return the mask of what is picked and what is near. A token that sees few entries has also picked others."""
        graph, rows, count = self._graph, self._rows, self._graph.shape(picks)[0]
        picked = graph.get_rows(graph.reshape(self.inputs["mask"], 1, self._length, rows), picks)
        picked = graph.reshape(graph.repeat(picked, each, count, rows), each * count, rows)
        near = self.inputs["near_mask"]
        return graph.cast(graph.concat(picked, graph.reshape(near, graph.shape(near)[0], rows)), F16)

    @property
    def _narrow_type(self) -> TensorType:
        return F16 if self._step.is_gpu else F32

    def _narrowed(self, keys: Tensor) -> Tensor:
        return self._graph.cast(keys, F16) if self._step.is_gpu else keys

    def _request_tiles(self) -> Iterator[range]:
        """Yield as many requests at a time as there is memory for their entries."""
        size = self._requests
        if self._length:
            longest = max(self._step.capacity.step_tokens // TOKENS_PER_GATHER, 1)
            size = max(longest * self._step.longest_list(self._sparsity) // self._length, 1)
        return _split(range(self._requests), size)

    def _tiles(self, rows: range, per_step: int) -> Iterator[range]:
        return _split(rows, math.ceil(self._step.capacity.step_tokens / per_step))

    def _part(self, x: Tensor, size: int, rows: range, kind: TensorType = F32) -> Tensor:
        """Return these rows of a contiguous tensor, which have `size` values each, as one."""
        values = size * len(rows)
        return self._graph.view(x, (values, 1, 1), (values, values), size * rows.start, kind)

    def _joined(self, tiles: list[Tensor], axis: int) -> Tensor:
        """Join by halves, since joining one at a time would copy the first tile once for each other."""
        if half := len(tiles) // 2:
            return self._graph.concat(self._joined(tiles[:half], axis), self._joined(tiles[half:], axis), axis)
        return tiles[0]


def _split(whole: range, size: int) -> Iterator[range]:
    return (whole[start : start + size] for start in range(0, len(whole), size))


@dataclass(frozen=True)
class _PickedTokens:
    graph: Graph
    layer: _LayerAccess
    picks: Tensor

    def write(self, shape: AttentionShape, kv_cache: list[Tensor], *rows: Tensor) -> None:
        cells = self.graph.reshape(self.layer.inputs["written_cells"], self.graph.shape(self.picks)[1])
        write_cells(self.graph, kv_cache, rows, cells)

    def attend(self, shape: AttentionShape, kv_cache: list[Tensor], queries: Tensor, sinks: Tensor | None) -> Tensor:
        return self.layer.attend_tokens(kv_cache, queries, self.picks, sinks)
