"""The end of the last shard's graph: logits, and the few of them that sampling needs."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shardwright.model.storage import F32
from shardwright_worker import ggml
from shardwright_worker.layers.builder import ModuleBuilder
from shardwright_worker.layers.decoder import build_lm_head
from shardwright_worker.runner.graph_cache import GraphOutputs
from shardwright_worker.sampling.sampler import Logits

TOP_K = 64  # the largest top_k that models' makers advise


@dataclass
class WantedLogits:
    """The tokens of a step whose logits are wanted, by their number in it, and then those logits."""

    whole: list[int]
    top: list[int]  # those for which the TOP_K largest are enough
    buffer: NDArray[np.float32]  # a row for each, which `logits` may refer to
    logits: dict[int, Logits] = field(default_factory=dict)

    def among(self, tokens: range) -> tuple[list[int], int]:
        """Return those in the range, first the ones that need all logits, and how many these are."""
        whole = [token for token in self.whole if token in tokens]
        return whole + [token for token in self.top if token in tokens], len(whole)


def build_logits(builder: ModuleBuilder, x: ggml.Tensor, takes_top_k: bool) -> GraphOutputs:
    """Add the LM head to a graph and, with `takes_top_k`, the search for each row's TOP_K largest logits."""
    graph = builder.graph
    logits = graph.output(build_lm_head(builder, x))
    if not takes_top_k:
        return {"logits": logits}
    ids = graph.top_k(logits, TOP_K)
    values = graph.get_rows(graph.reshape(logits, 1, builder.model.vocab_size, builder.tokens), ids)
    # Side by side, so that one copy reads both. F32 holds ids up to 16 million exactly.
    top = graph.concat(graph.reshape(values, TOP_K, builder.tokens), graph.cast(ids, F32))
    return {"logits": logits, "top": graph.output(top)}


def read_logits(outputs: GraphOutputs, wanted: WantedLogits, tokens: list[int], whole: int) -> None:
    """Read the logits of the LM head's rows, which are for `tokens`, with at most two copies in all."""
    if "top" not in outputs:
        whole = len(tokens)
    if whole:
        first = len(wanted.logits)
        rows = wanted.buffer[first : first + whole]
        ggml.read(outputs["logits"], rows)
        wanted.logits |= {token: Logits(row) for token, row in zip(tokens, rows, strict=False)}
    if whole < len(tokens):
        top = np.empty((len(tokens), 2, TOP_K), np.float32)
        ggml.read(outputs["top"], top)
        values, ids = top[:, 0], top[:, 1].astype(np.int32)
        wanted.logits |= {tokens[row]: Logits(values[row], ids[row]) for row in range(whole, len(tokens))}
