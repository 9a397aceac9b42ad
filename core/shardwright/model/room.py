"""What a shard keeps for the requests that it runs. The planner counts by these rules, and the worker lends by them."""

from dataclasses import dataclass

from shardwright.wire import STEP_TOKENS

HEAD_TOKENS = 16  # the most whose logits are there at once
SPAN_CELLS = 256  # attention looks at whole spans, so that a graph serves many steps and GPUs' kernels accept it


def whole_spans(cells: int) -> int:
    return -(-cells // SPAN_CELLS) * SPAN_CELLS


@dataclass(frozen=True)
class Room:
    cache_tokens: int
    max_seq_len: int
    slots: int = 1  # how many requests may each have a recurrent state and a ring

    def ring(self, window: int | None) -> int | None:
        """The cells that each request cycles through in a layer with a window, if that takes less than pages do."""
        if window is None or whole_spans(self.slots * (window + STEP_TOKENS)) >= whole_spans(self.cache_tokens):
            return None
        return window + STEP_TOKENS

    def cells(self, window: int | None = None) -> int:
        ring = self.ring(window)
        return whole_spans(self.slots * ring if ring else self.cache_tokens)
