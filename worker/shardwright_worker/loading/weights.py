"""Putting a shard's own tensors on its device, converting a few rows at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import closing
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.api.slices import Slice
from shardwright.api.spec import Precision
from shardwright.model.checkpoint import Checkpoint
from shardwright.model.storage import (
    FLOAT_TYPES,
    ModuleWeights,
    TensorType,
    Weight,
    WeightRole,
    weights_of,
)
from shardwright.records import digest
from shardwright.sources import ReadContext
from shardwright_worker import ggml
from shardwright_worker.layers.builder import DeviceWeight, DeviceWeights
from shardwright_worker.loading.conversion import HeldPiece
from shardwright_worker.loading.supply import ProgressCallback, WeightSupply


class WeightKey(NamedTuple):
    """A weight as one plan wants it: in which type, and where."""

    weight: Weight
    kind: TensorType
    on_host: bool = False  # beside a GPU

    @property
    def on_other_side(self) -> "WeightKey":
        return self._replace(on_host=not self.on_host)


class Weights:
    """The weights of one checkpoint that are on the device. Plans that need the same ones share them."""

    def __init__(self, checkpoint: Checkpoint, device: ggml.Device) -> None:
        self.checkpoint = checkpoint
        self.device = device
        self._loaded: dict[WeightKey, tuple[ggml.Storage, DeviceWeight]] = {}
        self._fingerprints: dict[tuple[Weight, TensorType], str] = {}  # of the checkpoint, when each was read
        self.checkpoint_for: Callable[[Slice | None], Checkpoint] = lru_cache(maxsize=4)(
            lambda rank_slice: checkpoint.sliced(rank_slice) if rank_slice else checkpoint
        )

    @property
    def size(self) -> int:
        """The bytes that they take on the device."""
        return sum(storage.size for key, (storage, _) in self._loaded.items() if not key.on_host)

    @property
    def host_size(self) -> int:
        """The bytes that they take in host RAM, beside a GPU."""
        return sum(storage.size for key, (storage, _) in self._loaded.items() if key.on_host)

    def keys(
        self,
        layers: range,
        precision: Precision,
        rank_slice: Slice | None = None,
        experts_in_ram: range = range(0),
        mtp: bool = False,
    ) -> set[WeightKey]:
        """Return the weights that a shard with these layers needs."""
        checkpoint = self.checkpoint_for(rank_slice)
        head = [checkpoint.lm_head] if layers.stop == len(checkpoint.layers) else []
        drafting = [checkpoint.mtp.weights] if mtp and head and checkpoint.mtp else []
        computed = weights_of(*checkpoint.layers[layers.start : layers.stop], *head, *drafting)
        on_host = {weight for experts in self.experts_on_host(experts_in_ram).values() for weight in experts}
        keys = {self._key(weight, precision, on_host) for weight in computed}
        if layers.start == 0 or drafting:
            keys |= {self._embedding_key(weight, precision) for weight in weights_of(checkpoint.embedding)}
        return keys

    def fingerprint(self, keys: set[WeightKey]) -> str:
        """Return a digest of the checkpoint as it was when these weights were read, which may not be as it is now."""
        return digest(sorted({self._fingerprints[key.weight, key.kind] for key in keys}))

    def experts_on_host(self, experts_in_ram: range) -> dict[int, tuple[Weight, ...]]:
        """Return the routed experts of those of the layers that have any. Without a GPU there is only one side."""
        checkpoint = self.checkpoint
        return {
            index: experts
            for index in (experts_in_ram if self.device.is_gpu else ())
            if (experts := checkpoint.blueprint.layers[index].feed_forward.routed_experts(checkpoint.layers[index]))
        }

    def tensors(self, module: ModuleWeights, precision: Precision, on_host: Collection[Weight] = ()) -> DeviceWeights:
        return {
            name: [self._loaded[self._key(weight, precision, on_host)][1] for weight in group]
            for name, group in module.items()
        }

    def tensors_beside_embeddings(self, embedding: ModuleWeights, precision: Precision) -> DeviceWeights:
        """Return those of the embedding's weights that graphs use."""
        rest = {
            name: group
            for name, group in embedding.items()
            if all(weight.role is not WeightRole.EMBEDDING for weight in group)
        }
        return self.tensors(rest, precision)

    def embedding_table(self, weight: Weight, precision: Precision) -> "EmbeddingTable":
        return EmbeddingTable(*self._loaded[self._embedding_key(weight, precision)])

    def _key(self, weight: Weight, precision: Precision, experts_on_host: Collection[Weight]) -> WeightKey:
        if weight.role is WeightRole.LOOKUP:
            return self._embedding_key(weight, precision)
        return WeightKey(weight, weight.held_as(precision), weight in experts_on_host)

    def _embedding_key(self, weight: Weight, precision: Precision) -> WeightKey:
        """A step reads only a few rows of a table, so a GPU's memory is better spent on anything else."""
        is_table = weight.role in (WeightRole.EMBEDDING, WeightRole.LOOKUP)
        return WeightKey(weight, weight.held_as(precision), self.device.is_gpu and is_table)

    def keep_only(self, keys: set[WeightKey]) -> None:
        """Free all other weights, but move those that are wanted on the other side, between the GPU and host RAM.

        The two directions take turns, so that neither side ever holds a tensor more than it does before or after.
        """
        unwanted = self._loaded.keys() - keys
        moving = {key for key in unwanted if key.on_other_side in keys and key.on_other_side not in self._loaded}
        for key in unwanted - moving:
            self._loaded.pop(key)[0].free()
        to_device = [key for key in moving if key.on_host]
        to_host = [key for key in moving if not key.on_host]
        device_growth = 0
        while to_device or to_host:
            key = (to_host if to_host and (device_growth > 0 or not to_device) else to_device).pop()
            self._copy_across(key)
            storage = self._loaded.pop(key)[0]
            device_growth += storage.size if key.on_host else -storage.size
            storage.free()

    def _copy_across(self, key: WeightKey) -> None:
        """Copy a weight that is loaded to the other side, a block at a time."""
        kind = key.kind
        source = self._loaded[key][1].tensor
        upload = _Upload(self.device, key.on_other_side)
        values = math.prod(key.weight.shape)
        block_values = ggml.COPY_BYTES // kind.block_bytes * kind.block_values
        try:
            for start in range(0, values, block_values):
                block = np.empty(kind.size(min(block_values, values - start)), np.uint8)
                ggml.read(source, block, kind.size(start))
                if whole := upload.put(start, block):
                    self._loaded[upload.key] = whole
        finally:
            upload.abandon()

    def load(
        self,
        keys: set[WeightKey],
        progress: ProgressCallback = lambda done, total: None,
        supply: WeightSupply | None = None,
    ) -> None:
        """Fetch, convert and upload the weights that are lacking. One that the other side has is copied from there."""
        for key in keys - self._loaded.keys():
            if key.on_other_side in self._loaded:
                self._copy_across(key.on_other_side)
        held_now = {(key.weight, key.kind) for key in self._loaded}
        self._fingerprints = {each: self._fingerprints[each] for each in held_now}
        if lacking := {(key.weight, key.kind) for key in keys} - held_now:
            self._fingerprints |= dict.fromkeys(lacking, self.checkpoint.fingerprint())
        uploads = defaultdict[HeldPiece, list[tuple[_Upload, int]]](list)  # a tied table is read once, for two
        for key in keys - self._loaded.keys():
            upload = _Upload(self.device, key)
            start = 0
            for piece in key.weight.pieces:
                uploads[HeldPiece(piece, key.kind)].append((upload, start))
                start += piece.values
        supply = supply or WeightSupply(self.checkpoint.source, ReadContext(), lambda: self.device.threads)
        try:
            with closing(supply.blocks(uploads, progress)) as blocks:
                for held, before, data in blocks:
                    for upload, start in uploads[held]:
                        if whole := upload.put(start + before, data):
                            self._loaded[upload.key] = whole
        finally:
            for each in uploads.values():
                for upload, _ in each:
                    upload.abandon()


class EmbeddingTable:
    """An embedding table in host memory. Its rows are looked up outside any graph."""

    def __init__(self, storage: ggml.Storage, weight: DeviceWeight) -> None:
        self._weight = weight
        self._rows = storage.raw().reshape(weight.rows, -1)

    def look_up(self, ids: NDArray[np.int32] | NDArray[np.int64]) -> NDArray[np.float32]:
        """Return the tokens' embeddings. An id that it lacks, as a tensor-parallel rank does, gets zeros."""
        rows = self._rows.take(ids, axis=0, mode="clip")
        lacking = (ids < 0) | (ids >= len(self._rows))
        if tiles := self._weight.tiles:
            for row, token in zip(rows, ids.clip(0, len(self._rows) - 1).tolist(), strict=True):
                tiles.read_row(token, row)
        rows[lacking] = 0  # which is zeros in every type, since the scales are
        return ggml.dequantize(rows, self._weight.kind).reshape(len(ids), -1)


class _Upload:
    """One weight that is being written to the device, block by block."""

    def __init__(self, device: ggml.Device, key: WeightKey) -> None:
        self.key = key
        weight, kind, _ = key
        self.weight = weight
        self.kind = kind
        self._device = device
        self._missing = kind.size(math.prod(weight.shape))
        self._storage: ggml.Storage | None = None
        self._repacks = False
        is_multiplied = weight.role not in (WeightRole.VECTOR, WeightRole.PER_HEAD, WeightRole.LOOKUP)
        tiled = is_multiplied and ggml.can_tile(kind, weight.shape)
        self._kernels = device.kernels if tiled else None

    def put(self, start: int, data: NDArray[np.uint8]) -> tuple[ggml.Storage, DeviceWeight] | None:
        """Write a block that begins at value `start`. Returns the weight once it is complete."""
        storage = self._storage = self._storage or self._allocate()
        offset = self.kind.size(start)
        if self._repacks:
            storage.raw()[offset : offset + len(data)] = data
        else:
            ggml.write(storage.tensors[0], data, offset)
        self._missing -= len(data)
        if self._missing:
            return None
        if self._repacks:
            storage.repack()
        self._storage = None
        tensor = storage.tensors[0]
        shape = self.weight.shape
        tiles = self._kernels.tile(tensor, self.kind, shape) if self._kernels else None
        return storage, DeviceWeight(tensor, shape[1], tiles, self.kind)

    def abandon(self) -> None:
        if self._storage:
            self._storage.free()
            self._storage = None

    def _allocate(self) -> ggml.Storage:
        device = self._device
        role = self.weight.role
        shape = (self.kind, self.weight.shape)
        if self.key.on_host or role is WeightRole.LOOKUP:
            # Experts are not repacked, since a GPU could not read them then, and large steps copy them to it.
            return ggml.Storage(device.expert_buffer_type if self.weight.routed else device.cpu_buffer_type, shape)
        # The CPU multiplies some quantized types much faster with their rows interleaved.
        is_plain_matrix = role in (WeightRole.MATRIX, WeightRole.SENSITIVE)
        repacks = is_plain_matrix and self.kind.name not in FLOAT_TYPES and not self._kernels
        repack_buffer_type = device.repack_buffer_type if repacks else None
        storage = ggml.Storage(repack_buffer_type or device.buffer_type, shape)
        if role is WeightRole.VECTOR or device.can_mul_mat(storage.tensors[0], self.weight.shape):
            self._repacks = repack_buffer_type is not None
            return storage
        # Also for a type that the GPU lacks: there it would have to be copied back at every step.
        storage.free()
        return ggml.Storage(device.cpu_buffer_type, shape)
