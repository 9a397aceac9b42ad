"""Running shards in this process, with frames between them, to look at logits."""

import functools
import os
from contextlib import closing, contextmanager
from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers

from shardwright.api.capacity import ShardCapacity
from shardwright.api.plan import ModelRef
from shardwright.api.spec import Precision
from shardwright.model.checkpoint import open_checkpoint
from shardwright.protocol import frames, wire
from shardwright.sources import open_source
from shardwright_worker import ggml
from shardwright_worker.ggml.kernels import load_kernels
from shardwright_worker.ggml.threads import Threads
from shardwright_worker.kv_cache.allocator import BlockTable
from shardwright_worker.loading.weights import Weights
from shardwright_worker.runner.model_runner import ModelRunner

ON_GPU = os.environ.get("SHARDWRIGHT_TEST_DEVICE") == "gpu"
CAPACITY = ShardCapacity(cache_tokens=1024, max_seq_len=512, slots=2)
TEXT = (
    "The lighthouse stood on a rock two miles from the harbour, and for forty years one family kept its lamp. "
    "Each evening the keeper climbed 112 steps, trimmed the wick and wrote the weather in a book. In the "
    "winter of 1893 a storm broke the glass, so he and his daughter held up lanterns until morning, and three "
    "ships came home safely.\n\ndef mean(values):\n    if not values:\n        raise ValueError('no values')\n    "
    "return sum(values) / len(values)\n\nWater boils at a lower temperature on a mountain because the air "
    "presses on it less. That is why rice takes longer to cook in La Paz than it does in Lisbon, and why a "
    "pressure cooker saves so much time."
)


@functools.cache
def device():
    found = ggml.Device(ON_GPU, Threads())
    assert found.is_gpu == ON_GPU, "ggml finds no GPU"
    return found


def use_backend(monkeypatch, name):
    """Have the device choose this attention back end, or skip the test if it cannot."""
    device()  # which is made once, and must not be made under this setting
    monkeypatch.setenv("SHARDWRIGHT_KERNELS", "on" if name == "PageTables" and not ON_GPU else "off")
    monkeypatch.setattr(device(), "kernels", load_kernels())
    if name in ("Spans", "SparseSpans", "GatheredSpans"):
        monkeypatch.setattr(device(), "skips_masked_tiles", name != "GatheredSpans")
        monkeypatch.setattr(device(), "has_sparse_attention", name == "SparseSpans")
        monkeypatch.setattr(device(), "has_paged_attention", lambda _: False)
    elif name == "PageTables" and not device().kernels:
        pytest.skip("our kernels are not for this device")
    elif not device().has_paged_attention(ggml.AttentionShape(4, 2, 64, 1.0)):
        pytest.skip("ggml has no paged attention on this device")


def manual_ids(folder, count):
    """Return the first tokens of a long real text that every machine has: chapters of Python's language reference."""
    text = "\n".join(topics[name] for name in ("execmodel", "objects", "types"))
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert len(ids) >= count
    return ids[:count]


def through_link(frame, precision=Precision.FULL):
    data = wire.encode(frame, 1, precision)
    return wire.decode_body(wire.decode_header(data[: wire.HEADER.size])[0], data[wire.HEADER.size :])


def step_of(data, request=1, position=0):
    return frames.Step((frames.BatchEntry(request, position, len(data)),), data)


def head(runner, hidden):
    logits, most = np.empty((len(hidden), runner.model.vocab_size), np.float32), runner.capacity.head_rows
    for start in range(0, len(hidden), most):
        runner.logits(hidden[start : start + most], logits[start : start + most])
    return logits


def run(runner, *requests):
    """Run one step. Each entry is a block table, a position and ids; the logits of each come back."""
    entries = [runner.allocate(table, position, len(ids)) for table, position, ids in requests]
    hidden = runner.forward(entries, np.array([token for *_, ids in requests for token in ids], np.int32)[:, None])
    return np.split(head(runner, hidden), np.cumsum([len(ids) for *_, ids in requests])[:-1])


def describe(source):
    """Return the profile of a path, or of a source."""
    with closing(open_source(ModelRef(source=source if isinstance(source, str) else f"file://{source}"))) as opened:
        return open_checkpoint(opened).profile()


@contextmanager
def pipeline(path, cuts=(), weights="Full", capacity=CAPACITY):
    """Yield the model runners of a pipeline, and the weights of each."""
    held, runners, precision = [], [], Precision(weights)
    try:
        with closing(open_source(ModelRef(source=f"file://{path}"))) as source:
            checkpoint = open_checkpoint(source)
            for layers in map(range, (0, *cuts), (*cuts, len(checkpoint.layers))):
                held.append(Weights(checkpoint, device()))
                held[-1].load(held[-1].keys(layers, precision, mtp=capacity.mtp))
                runners.append(ModelRunner(held[-1], layers, precision, capacity))
        yield runners, held
    finally:
        for runner in runners:
            runner.free()
        for loaded in held:
            loaded.keep_only(set())


def steps(runners, ids, links="Full", decoded=16, step=CAPACITY.step_tokens):
    """One request's logits, step by step. The last `decoded` tokens go one at a time, and those before in chunks."""
    tables, prompt = [BlockTable() for _ in runners], len(ids) - decoded
    starts = [*range(0, prompt, step), *range(prompt, len(ids))]
    for start, end in zip(starts, [*starts[1:], len(ids)], strict=True):
        data = np.array(ids[start:end], np.int32)[:, None]
        for runner, table in zip(runners, tables, strict=True):
            data = through_link(step_of(data, position=start), Precision(links)).data
            data = runner.forward([runner.allocate(table, start, len(data))], data)
        yield head(runners[-1], data)
    for runner, table in zip(runners, tables, strict=True):
        runner.pages.release(table)


def logits(path, ids, cuts=(), weights="Full", links="Full", decoded=16, capacity=CAPACITY, step=CAPACITY.step_tokens):
    """Return the logits of every position."""
    with pipeline(path, cuts, weights, capacity) as (runners, _):
        return np.concatenate(list(steps(runners, ids, links, decoded, step)))


def kl_divergence(reference, other):
    def log_softmax(values):
        shifted = values.astype(np.float64) - values.max(axis=-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))

    p, q = log_softmax(reference), log_softmax(other)
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())
