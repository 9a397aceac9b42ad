"""What a shard keeps for the requests that it runs. The planner counts by these rules, and the worker lends by them."""

from dataclasses import dataclass

CPU_STEP_TOKENS = 128
SPAN_CELLS = 256  # attention looks at whole spans, so that a graph serves many steps and GPUs' kernels accept it


def whole_spans(cells: int) -> int:
    return -(-cells // SPAN_CELLS) * SPAN_CELLS


@dataclass(frozen=True)
class ShardCapacity:
    cache_tokens: int
    max_seq_len: int
    slots: int = 1  # how many requests may each have a recurrent state and a ring
    step_tokens: int = CPU_STEP_TOKENS  # the most in one step

    @property
    def head_rows(self) -> int:
        """The most tokens whose logits are there at once."""
        return min(max(self.step_tokens // 8, 16), 64)

    def sliding_window_cells(self, window: int | None) -> int | None:
        """The cells that each request cycles through in a layer with a window, if that takes less than pages do."""
        if window is None:
            return None
        sliding_window_cells = window + self.step_tokens
        return (
            sliding_window_cells
            if whole_spans(self.slots * sliding_window_cells) < whole_spans(self.cache_tokens)
            else None
        )

    def cells(self, window: int | None = None) -> int:
        sliding_window_cells = self.sliding_window_cells(window)
        return whole_spans(self.slots * sliding_window_cells if sliding_window_cells else self.cache_tokens)
