"""Predicting the tokens after a step's with the MTP layer, and keeping its KV cache true to what was sampled."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardwright.protocol.codecs import Floats
from shardwright.protocol.frames import BatchEntry, Step, StepResult
from shardwright_worker import ggml
from shardwright_worker.kv_cache.allocator import BlockTable, PagedEntry
from shardwright_worker.runner.lm_head import WantedLogits, read_logits
from shardwright_worker.runner.model_runner import ModelRunner
from shardwright_worker.runner.mtp_pass import MtpPass
from shardwright_worker.sampling.draft_source import DraftQuery, DraftSource
from shardwright_worker.sampling.sampler import Logits


class _DraftChain(NamedTuple):
    """The hidden states that a request's drafts are made from: the model's own, and then one from each draft."""

    position: int  # of the first
    hidden: list[Floats]


class MtpSource(DraftSource):
    """One session's use of the MTP layer. It remembers nothing but the last step."""

    def __init__(self, runner: ModelRunner, mtp: MtpPass, table_of: Callable[[int], BlockTable]) -> None:
        self._runner = runner
        self._mtp = mtp
        self._table_of = table_of
        self._chains: dict[int, _DraftChain] = {}  # by request
        self._logits = np.empty((1, runner.model.vocab_size), np.float32)

    def after_step(self, step: Step, result: StepResult) -> None:
        """Write the cell of each entry's last token that counts, now that the next is known. `step` has the outputs."""
        self._chains.clear()
        cells: dict[int, PagedEntry] = {}
        for (entry, rows), sampled in zip(step.rows(), result.tokens, strict=True):
            if entry.wanted and len(entry.following) < entry.tokens and min(sampled) >= 0:
                last = _last_that_counts(entry, sampled)
                position = entry.position + last
                following = (sampled[last - entry.tokens],)
                cells[entry.request] = PagedEntry(self._table_of(entry.request), position, 1, following=following)
                self._chains[entry.request] = _DraftChain(position, [step.data[rows.start + last].copy()])
        if not cells:
            return
        with self._runner.on_device(None):
            # Another session's request may have taken their pages while these were sampled.
            if requests := [request for request, cell in cells.items() if not cell.table.fault]:
                hidden = [self._chains[request].hidden[0] for request in requests]
                for cached in self._mtp.prepare_cells([cells[request] for request in requests], hidden):
                    self._runner.forward_pass.run(cached, step.alone)

    def next_logits(self, query: DraftQuery) -> Logits | None:
        request, tokens, accepted = query.request, query.tokens, query.accepted
        chain, depth = self._chains.get(request), len(tokens) - accepted
        if chain is None or chain.position != accepted - 2 or depth >= len(chain.hidden):
            return None
        position = chain.position + depth
        with self._runner.on_device(None):
            table = self._runner.pages.reaching(self._table_of(request), position)
            if table is None or position >= self._runner.capacity.max_seq_len:
                return None
            entry = PagedEntry(table, position, 1, following=(tokens[-1],))
            cached = self._mtp.prepare_draft(entry, chain.hidden[depth], is_own_output=depth > 0)
            self._runner.forward_pass.run(cached, query.alone)
            output = np.empty(self._runner.model.hidden_size, np.float32)
            ggml.read(cached.outputs["hidden"], output)
            if not np.isfinite(output).all():
                self._runner.forward_pass.kv_storage.wipe([entry], layers=[self._mtp.index])
                return None
            wanted = WantedLogits([], [], self._logits)
            read_logits(cached.outputs, wanted, [0], whole=int(query.needs_all))
        chain.hidden[depth + 1 :] = [output]
        return wanted.logits[0]

    def release(self, request: int) -> None:
        self._chains.pop(request, None)


def _last_that_counts(entry: BatchEntry, sampled: tuple[int, ...]) -> int:
    """Return the number of the entry's first token that is followed by a wrong draft, or else of its last."""
    following = entry.following
    first = entry.tokens - min(entry.drafts + 1, entry.wanted)
    wrong = (row for row in range(first, len(following)) if following[row] != sampled[row - entry.tokens])
    return next(wrong, entry.tokens - 1)
