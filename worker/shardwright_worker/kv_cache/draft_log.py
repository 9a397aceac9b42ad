"""The inputs that recurrent layers keep of a request's last tokens, until it is known which drafts were right.

A token's inputs are about a hundredth of the state, so this takes far less than a copy of the state for each draft.
"""

from collections.abc import Iterator, Mapping
from typing import NoReturn

import numpy as np

from shardwright.api.capacity import ShardCapacity
from shardwright.model.layers.base import Mixer
from shardwright.model.storage import F32, I32, TensorType
from shardwright.protocol.frames import LinkError
from shardwright_worker import ggml
from shardwright_worker.kv_cache.allocator import PagedEntry
from shardwright_worker.layers.base import DraftRows


def padded_rows(count: int) -> int:
    """Round up to a power of two, so that a few graphs serve drafts of any length."""
    return 1 << (count - 1).bit_length()


class DraftLog:
    """A ring of rows for each slot, and the positions that each slot's state has yet to take in.

    The ranks of a group see the same steps, so each keeps this account by itself.
    """

    def __init__(self, mixers: Mapping[int, Mixer], capacity: ShardCapacity) -> None:
        self._sizes = {index: mixer.draft_input_sizes for index, mixer in mixers.items() if mixer.state_sizes}
        self.tokens = capacity.draft_tokens if self._sizes and all(self._sizes.values()) else 0  # of each ring
        self._spare_row = capacity.slots * self.tokens  # which padding writes to
        self._pending: dict[int, range] = {}  # by slot
        self.tensors: dict[int, list[ggml.Tensor]] = {}  # by layer

    def tensor_shapes(self) -> list[tuple[TensorType, ggml.TensorShape]]:
        sizes = [size for sizes in self._sizes.values() for size in sizes] if self.tokens else []
        return [(F32, (size, self._spare_row + 1, 1)) for size in sizes]

    def take_tensors(self, tensors: Iterator[ggml.Tensor]) -> None:
        """Take the next tensors, which have the shapes of `tensor_shapes`."""
        if self.tokens:
            self.tensors = {index: [next(tensors) for _ in sizes] for index, sizes in self._sizes.items()}

    def pending(self, slot: int) -> range:
        """Return the positions that are only in the log. They begin with the number of tokens in the state."""
        return self._pending.get(slot, range(0))

    def set_state(self, slot: int, tokens: int) -> None:
        """Note that a slot's state is now that after so many tokens, and that none follows them."""
        self._pending[slot] = range(tokens, tokens)

    def mark_settled(self, slot: int, tokens: int) -> None:
        """Note that the state has taken in the pending tokens up to so many."""
        self._pending[slot] = range(tokens, self._pending[slot].stop)

    def rows(self, slot: int, positions: range, count: int) -> list[int]:
        """Return the rows of these positions, with the last one repeated to make so many."""
        padded = [*positions, *[positions[-1]] * (count - len(positions))]
        return [slot * self.tokens + position % self.tokens for position in padded]

    def input_shapes(self, entry: PagedEntry, rows: int) -> ggml.InputShapes:
        """A graph is cached by the names of its inputs, so one of them has the number of rows that are replayed."""
        count = padded_rows(max(entry.drafts, entry.tokens))
        return {"log_written": (I32, (rows,)), "log_own": (I32, (rows,)), ("log_replayed", count): (I32, (count,))}

    def bind(self, inputs: ggml.InputTensors) -> dict[int, DraftRows]:
        """Return each recurrent layer's rows, if the graph with these inputs is for a step with drafts."""
        for count in {padded_rows(tokens + 1) for tokens in range(self.tokens)}:
            if replayed := inputs.get(("log_replayed", count)):
                return {
                    index: DraftRows(logs, inputs["log_written"], replayed, count, inputs["log_own"])
                    for index, logs in self.tensors.items()
                }
        return {}

    def fill(self, entry: PagedEntry, inputs: ggml.InputArrays) -> None:
        """Write the values of `input_shapes`. The state must have taken in the settled tokens before the entry."""
        slot, end = entry.table.slot, entry.position + entry.tokens
        pending = self.pending(slot)
        if not entry.settled_before <= pending.start <= entry.position <= pending.stop:
            raise LinkError(f"drafts at position {entry.position} do not follow the tokens that these layers have")
        replayed = self._pending[slot] = range(pending.start, end)
        count = padded_rows(max(entry.drafts, entry.tokens))
        inputs["log_replayed", count][:] = self.rows(slot, replayed, count)
        written, own = inputs["log_written"], inputs["log_own"]
        written[:] = self._spare_row
        written[: entry.tokens] = self.rows(slot, range(entry.position, end), entry.tokens)
        own[:] = entry.position - replayed.start
        own[: entry.tokens] += np.arange(entry.tokens, dtype=np.int32)


class NoCacheAccess:
    """The KV cache, for a graph that runs only recurrences."""

    def write(self, *arguments: object) -> NoReturn:
        raise AssertionError("a recurrence has no keys and values")

    def attend(self, *arguments: object) -> NoReturn:
        raise AssertionError("a recurrence does not attend")
