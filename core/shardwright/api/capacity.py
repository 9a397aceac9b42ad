"""The limits that size a shard's KV cache. The planner counts by these rules, and the worker allocates by them."""

from dataclasses import dataclass

from shardwright.api.spec import Precision

CPU_STEP_TOKENS = 128
PAGE_CELLS = 64
DRAFT_SEQ_LEN = 4096  # a draft model sees no more of a request, or it would be slower than the model at long contexts
_DRAFT_STEP_TOKENS = 256
RECURRENT_DRAFT_TOKENS = 16
MIN_KV_STORE_BYTES = 16 * 2**20  # what a worker's KV store holds even if its plan has no RAM to spare
SPAN_CELLS = 256  # attention looks at whole spans, so that a graph serves many steps and GPUs' kernels accept it


def whole_pages(cells: int) -> int:
    return -(-cells // PAGE_CELLS) * PAGE_CELLS


def whole_spans(cells: int) -> int:
    return -(-cells // SPAN_CELLS) * SPAN_CELLS


def sparse_graph_bytes(layers: int, gpu: bool) -> int:
    """Returns the host RAM for the cached graphs of so many layers of a model with sparse attention.

    Such a layer adds hundreds of tensors to each graph, so these outgrow a worker's fixed overhead. A GPU's worker
    builds more of them ahead.
    """
    return layers * (6 if gpu else 3) * 2**20


@dataclass(frozen=True)
class ShardCapacity:
    """How many tokens and requests a shard can hold and run. A cell holds one token's keys and values."""

    cache_tokens: int
    max_seq_len: int
    slots: int = 1  # how many requests may each have a recurrent state and a sliding-window cache
    step_tokens: int = CPU_STEP_TOKENS  # the most in one step
    cache_precision: Precision = Precision.FULL  # or Int8
    checkpoints: int = 0  # how many copies of a slot it may keep in host RAM, for prefix caching
    draft_tokens: int = 0  # of how many of a request's tokens recurrent layers can keep the inputs, to verify drafts
    mtp: bool = False  # whether the last shard runs the model's layer for multi-token prediction

    @property
    def head_rows(self) -> int:
        """The most tokens whose logits the LM head computes at once."""
        return min(max(self.step_tokens // 8, 16), 64)

    def sliding_window_cells(self, window: int | None) -> int | None:
        """The size of each request's sliding-window cache, or None if the paged cache takes less memory."""
        if window is None:
            return None
        per_request = whole_pages(window + self.step_tokens)  # checkpoints copy whole pages
        if whole_spans(self.slots * per_request) < whole_spans(self.cache_tokens):
            return per_request
        return None

    def checkpoint_cells(self, window: int | None) -> int:
        """How much of a layer's KV cache a checkpoint copies. What is in pages is shared instead."""
        return whole_pages(window) if window and self.sliding_window_cells(window) else 0

    def cells(self, window: int | None = None) -> int:
        """The size of the KV cache of a layer with this window."""
        per_request = self.sliding_window_cells(window)
        return whole_spans(self.slots * per_request if per_request else self.cache_tokens)


def draft_capacity(max_seq_len: int, step_tokens: int) -> ShardCapacity:
    """Returns the capacity of a draft model beside a shard with this step. So many slots keep its windows in pages."""
    cache_tokens = 2 * max_seq_len
    return ShardCapacity(cache_tokens, max_seq_len, cache_tokens, min(step_tokens, _DRAFT_STEP_TOKENS))
