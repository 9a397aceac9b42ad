"""Bringing a request's recurrent state up to date with the draft tokens that turned out to be right."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from shardwright.model.blueprint import Blueprint
from shardwright.model.storage import F32, I32
from shardwright_worker import ggml
from shardwright_worker.kv_cache.draft_log import padded_rows
from shardwright_worker.kv_cache.storage import KvStorage
from shardwright_worker.layers.builder import DeviceWeights, ModuleBuilder
from shardwright_worker.layers.recurrence import RecurrentModule
from shardwright_worker.layers.registry import mixer_module
from shardwright_worker.runner.graph_cache import CachedGraph, GraphCache, GraphOutputs


class Settler:
    """The graphs that run a shard's recurrences, and nothing else, on rows of the draft log."""

    def __init__(
        self, model: Blueprint, weights: Mapping[int, DeviceWeights], storage: KvStorage, graphs: GraphCache
    ) -> None:
        self._model = model
        self._weights = weights
        self._storage = storage
        self._graphs = graphs

    def prepare(self, slot: int, tokens: int) -> CachedGraph | None:
        """Return a graph that takes in a slot's pending tokens up to so many, if there are any. It must be run."""
        log = self._storage.draft_log
        pending = log.pending(slot)
        positions = range(pending.start, min(tokens, pending.stop))
        if not positions:
            return None
        count = len(positions)
        # Padded rows must hold all the tokens whose inputs the state keeps.
        is_padded = count >= max(self._storage.last_tokens)
        rows = padded_rows(count) if is_padded else count
        shapes: ggml.InputShapes = {"slots": (I32, (1,)), "rows": (I32, (rows,))}
        if is_padded:
            shapes["is_token"] = F32, (1, rows)
            shapes |= {("last_rows", last): (I32, (last,)) for last in self._storage.last_tokens}
        cached = self._graphs.get(("settle", rows, is_padded), shapes, partial(self._build, rows))
        inputs = cached.inputs
        inputs["slots"][0] = slot
        inputs["rows"][:] = log.rows(slot, positions, rows)
        if is_padded:
            inputs["is_token"][:, 0] = np.arange(rows) < count
            for last in self._storage.last_tokens:
                inputs["last_rows", last][:] = range(count - last, count)
        log.mark_settled(slot, positions.stop)
        return cached

    def _build(self, rows: int, graph: ggml.Graph, inputs: ggml.InputTensors) -> GraphOutputs:
        states = self._storage.bind_recurrent(inputs)
        for index, logs in self._storage.draft_log.tensors.items():
            module = mixer_module(self._model.layers[index].mixer)
            assert isinstance(module, RecurrentModule)
            builder = ModuleBuilder(graph, self._model, self._weights[index], rows)
            module.recur(builder, states[index], *(graph.get_rows(log, inputs["rows"]) for log in logs))
        return {}
