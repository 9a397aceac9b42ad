"""Our matrix products on the CPU against ggml's, plain and repacked, on one thread. Arguments pick formats.

A kernel of our own is worth keeping only if it beats the better of those by 20% for some size of step.
SHARDWRIGHT_KERNELS=avx2, with a SHARDWRIGHT_GGML that has only the haswell variant, shows a processor without AVX-512.
"""

import math
import os
import sys
import time
from contextlib import ExitStack
from statistics import median

import numpy as np

from shardwright.model.storage import F32, FLOAT_TYPES, I32, WEIGHT_TYPES
from shardwright_worker import ggml
from shardwright_worker.ggml.threads import Threads
from shardwright_worker.ggml.tiles import TILED_TYPES

DENSE = 2560, 4096, 1  # Qwen3-4B's queries
EXPERTS = 2048, 768, 128  # Qwen3-30B-A3B's gates
EXPERTS_PER_TOKEN = 8
FORMATS_OF_EXPERTS = "Q8_0", "Q4_K", "Q6_K"
STEPS = {1: 15, 8: 9, 512: 3}  # tokens, and the rounds that they are timed in
UNCACHED_BYTES = 64 << 20  # copies of a matrix take turns, so that each comes from memory
WORTH_KEEPING = 1.2


def allocate(cleanup, buffer_type, kind, shape):
    storage = ggml.Storage(buffer_type, (kind, shape))
    cleanup.callback(storage.free)
    return storage


def matrices(cleanup, device, path, kind, shape):
    """Return copies of a matrix as a path holds it, each with its tiles if it has any. ggml repacks only some types."""
    buffer_type = device.repack_buffer_type if path == "repacked" else device.buffer_type
    if path == "repacked" and (kind.name in FLOAT_TYPES or not buffer_type):
        return []
    rows = np.random.default_rng(0).standard_normal((16, shape[0]), np.float32)
    rows = rows.view(np.uint8).ravel() if kind == F32 else ggml.quantize(rows, kind)
    copies = []
    for _ in range(math.ceil(UNCACHED_BYTES / kind.size(math.prod(shape)))):
        storage = allocate(cleanup, buffer_type, kind, shape)
        (tensor,) = storage.tensors
        if not device.can_mul_mat(tensor, shape):
            return []
        storage.raw().reshape(-1, len(rows))[:] = rows
        if path == "repacked":
            storage.repack()
        copies.append((tensor, device.kernels.tile(tensor, kind, shape) if path == "ours" else None))
    return copies


def seconds(device, scratch, matrix, tiles, x, ids):
    graph = device.new_graph(16)
    if ids:
        graph.output(tiles.mul_mat_id(graph, x, ids) if tiles else graph.mul_mat_id(matrix, x, ids))
    else:
        graph.output(tiles.mul_mat(graph, x) if tiles else graph.mul_mat(matrix, x))
    scratch.place(graph)
    began = time.thread_time()
    device.compute(graph, alone=True)
    taken = time.thread_time() - began
    graph.free()
    return taken


def compare(device, kind, shape):
    """Yield for each size of step the median of our speed, in billions of products a second, and of ggml's best."""
    columns, rows, experts = shape
    generator = np.random.default_rng(0)
    with ExitStack() as cleanup:
        paths = {path: matrices(cleanup, device, path, kind, shape) for path in ("ours", "plain", "repacked")}
        times = {path: [] for path, copies in paths.items() if copies}
        scratch = ggml.Scratch(device)
        cleanup.callback(scratch.free)
        for tokens, rounds in STEPS.items():
            x_shape = (columns, tokens, 1) if experts == 1 else (columns, 1, tokens)
            (x,) = allocate(cleanup, device.buffer_type, F32, x_shape).tensors
            (ids,) = allocate(cleanup, device.buffer_type, I32, (EXPERTS_PER_TOKEN, tokens, 1)).tensors
            ggml.write(x, generator.standard_normal((tokens, columns), np.float32))
            for _ in range(rounds + 1):  # the first touches new memory, and is not counted
                order = generator.random((tokens, EXPERTS[2])).argsort()
                ggml.write(ids, order[:, :EXPERTS_PER_TOKEN].astype(np.int32))
                for path, taken in times.items():
                    matrix, tiles = paths[path][len(taken) % len(paths[path])]
                    taken.append(seconds(device, scratch, matrix, tiles, x, ids if experts > 1 else None))
            products = columns * rows * tokens * (EXPERTS_PER_TOKEN if experts > 1 else 1)
            speeds = {path: products / median(taken[-rounds:]) / 1e9 for path, taken in times.items()}
            yield speeds.pop("ours"), max(speeds.values())


def main():
    os.environ["SHARDWRIGHT_THREADS"] = "1"
    device = ggml.Device(False, Threads())
    if not device.kernels:
        sys.exit("Our kernels are turned off, or are not for this processor.")
    if unknown := set(sys.argv[1:]) - set(TILED_TYPES):
        sys.exit(f"We have no kernel for {', '.join(unknown)}; the formats are {', '.join(TILED_TYPES)}.")
    print(f"{device.description}, {device.kernels.instruction_set}: ours / ggml's, at {list(STEPS)} tokens")
    needless = []
    for name in sys.argv[1:] or TILED_TYPES:
        for shape in (DENSE, EXPERTS) if name in FORMATS_OF_EXPERTS else (DENSE,):
            label = name if shape is DENSE else f"{name}, experts"
            speeds = list(compare(device, WEIGHT_TYPES[name], shape))
            cells = (f"{ours:.0f} / {theirs:.0f} = {ours / theirs:.1f}" for ours, theirs in speeds)
            print("|", label, "|", " | ".join(cells), "|", flush=True)
            if all(ours < WORTH_KEEPING * theirs for ours, theirs in speeds):
                needless.append(label)
    if needless:
        sys.exit(f"ggml is nearly as fast for {'; '.join(needless)}.")


if __name__ == "__main__":
    main()
