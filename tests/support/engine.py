"""Running shards in this process, with frames between them, to look at logits."""

from contextlib import closing

import numpy as np

from shardwright import wire
from shardwright.model.checkpoint import open_checkpoint
from shardwright.model.sources import open_source
from shardwright.plan import ModelRef
from shardwright.spec import Precision
from shardwright_worker import ggml
from shardwright_worker.cache import Lease
from shardwright_worker.stage import Stage
from shardwright_worker.threads import Threads
from shardwright_worker.weights import Weights


def through_link(frame, precision=Precision.FULL):
    data = wire.encode(frame, 1, precision)
    return wire.decode_body(wire.decode_header(data[: wire.HEADER.size])[0], data[wire.HEADER.size :])


def logits(folder, ids, cuts=(), weights="Full", links="Full", decoded=16):
    """For every position. The last `decoded` tokens go one at a time, and those before them in chunks."""
    with closing(open_source(ModelRef(source=f"file://{folder}"))) as source:
        checkpoint, device, held, stages = open_checkpoint(source), ggml.Device(False, Threads()), [], []
        for start, end in zip((0, *cuts), (*cuts, checkpoint.config.num_hidden_layers), strict=True):
            held.append(Weights(checkpoint, device))
            held[-1].load(held[-1].keys(range(start, end), Precision(weights)))
            stages.append((Stage(held[-1], range(start, end), Precision(weights), 512), Lease()))
    prompt, rows = len(ids) - decoded, []
    starts = [*range(0, prompt, wire.STEP_TOKENS), *range(prompt, len(ids))]
    for start, end in zip(starts, [*starts[1:], len(ids)], strict=True):
        data = np.array(ids[start:end], np.int32)[:, None]
        for stage, lease in stages:
            data = stage.forward(lease, through_link(wire.Step(1, start, data), Precision(links)).data)
        rows.append(stages[-1][0].logits(data))
    for (stage, _), loaded in zip(stages, held, strict=True):
        stage.free()
        loaded.keep_only(set())
    return np.concatenate(rows)


def kl_divergence(reference, other):
    def log_softmax(values):
        shifted = values.astype(np.float64) - values.max(axis=-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))

    p, q = log_softmax(reference), log_softmax(other)
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())
