"""The end of the last shard's graph: logits, and the few of them that sampling needs."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shardwright_worker import ggml
from shardwright_worker.layers.block import Block
from shardwright_worker.layers.decoder import run_head
from shardwright_worker.runner.graph_cache import Outputs
from shardwright_worker.sampling.sampler import Logits

TOP_K = 64  # the largest top_k that models' makers advise


@dataclass
class WantedLogits:
    """The tokens of a step whose logits are wanted, by their number in it, and then those logits."""

    whole: list[int]
    top: list[int]  # those for which the TOP_K largest are enough
    room: NDArray[np.float32]  # a row for each, which `logits` may refer to
    logits: dict[int, Logits] = field(default_factory=dict)

    def among(self, tokens: range) -> tuple[list[int], int]:
        """Those in the range, the whole ones first, and how many these are."""
        whole = [token for token in self.whole if token in tokens]
        return whole + [token for token in self.top if token in tokens], len(whole)


def build_head(b: Block, x: ggml.Tensor, takes_top: bool) -> Outputs:
    g, logits = b.g, b.g.output(run_head(b, x))
    if not takes_top:
        return {"logits": logits}
    ids = g.output(g.top_k(logits, TOP_K))
    values = g.output(g.get_rows(g.reshape(logits, 1, b.model.vocab_size, b.tokens), ids))
    return {"logits": logits, "top_ids": ids, "top_logits": values}


def read_head(outputs: Outputs, wanted: WantedLogits, tokens: list[int], whole: int) -> None:
    """`tokens` are those of the head's rows. However many they are, it takes at most three copies."""
    if "top_ids" not in outputs:
        whole = len(tokens)
    if whole:
        first = len(wanted.logits)
        ggml.read(outputs["logits"], rows := wanted.room[first : first + whole])
        wanted.logits |= {token: Logits(row) for token, row in zip(tokens, rows, strict=False)}
    if whole < len(tokens):
        ids, values = (np.empty((len(tokens), TOP_K), kind) for kind in (np.int32, np.float32))
        ggml.read(outputs["top_ids"], ids)
        ggml.read(outputs["top_logits"], values)
        wanted.logits |= {tokens[row]: Logits(values[row], ids[row]) for row in range(whole, len(tokens))}
