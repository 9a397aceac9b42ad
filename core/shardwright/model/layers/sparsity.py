"""What every kind of sparse attention has in common: its entries, its picks, and the memory that they take."""

import math
from dataclasses import dataclass

from shardwright.api.capacity import CPU_STEP_TOKENS, PAGE_CELLS, whole_spans
from shardwright.model.storage import F16, F32

# A step's rows are scored, and then attended, in so many tiles at most. Each reuses the memory of the one before.
SCORE_TILES, ATTENTION_TILES = 4, 32
TOKENS_PER_GATHER = CPU_STEP_TOKENS  # for so many tokens of a step, there is memory for one request's entries


@dataclass(frozen=True)
class Sparsity:
    """How a layer of sparse attention sums up its context, and how much of it a token attends to.

    Each complete group of `ratio` tokens is pooled into an entry of the paged KV cache. An indexer may score the
    entries by their index keys, and pick the best for each token. The token then attends to one of two things:

    - Without a window, to the tokens of the picked groups and to those of its own unfinished group.
    - With a window, to the tokens in that and to the compressed entries, which are keys and values at once.

    The window and the inputs of unfinished groups are recurrent state.
    """

    ratio: int = 0  # or 0 if there is only a window
    pooled: tuple[int, ...] = ()  # for each thing that is pooled, the values that a token contributes
    overlaps: bool = False  # whether an entry also pools the group before its own
    index_dim: int = 0  # of an index key, or 0 if a token sees every entry
    picks: int = 0  # entries, not tokens
    window: int = 0
    head_dim: int = 0  # of a token in the window, and of a compressed entry

    @property
    def span(self) -> int:
        """How many tokens are pooled into one entry."""
        return 2 * self.ratio if self.overlaps else self.ratio

    @property
    def entries_per_page(self) -> int:
        """An entry is in the page in which its group ends. So with groups of several pages, some rows stay empty."""
        return math.ceil(PAGE_CELLS / self.ratio) if self.ratio else 0

    @property
    def entry_sizes(self) -> tuple[int, ...]:
        """The F16 values that an entry takes in each of its tensors: the index keys, then the compressed entries."""
        return tuple(size for size in (self.index_dim, self.head_dim) if size and self.ratio)

    @property
    def cache_bytes_per_token(self) -> int:
        return math.ceil(F16.size(self.entries_per_page * sum(self.entry_sizes)) / PAGE_CELLS)

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The last inputs of each thing that is pooled, and then the window."""
        pooled = tuple(self.span * size for size in self.pooled)
        return (*pooled, self.window * self.head_dim) if self.window else pooled

    @property
    def context_bytes_per_page(self) -> int:
        """The inputs and the working memory that each token of a step takes for each page of the longest context."""
        if not self.ratio:
            return 0
        if self.index_dim:  # a GPU sorts the scores in memory of its own
            scores, gathered = 3 * F32.size(1) / SCORE_TILES, F16.size(self.index_dim)
        else:  # the entries are gathered, joined to the window and padded
            scores, gathered = 0, 3 * F32.size(self.head_dim)
        mask, lists = F16.size(1), F32.size(self.ratio + 1)
        return math.ceil((mask + scores + (gathered + lists) / TOKENS_PER_GATHER) * PAGE_CELLS / self.ratio)

    def listed(self, picks: int) -> int:
        """Return how many keys a token with so many picks attends to, with the padding that GPUs' kernels need."""
        return whole_spans(picks + self.window if self.window else (picks + 1) * self.ratio)

    def working_values(self, cell_values: int, output_values: int) -> int:
        """Return the F32 values for each token of a step, beyond those of the projections.

        `cell_values` is the size of one token's keys and values, and `output_values` that of all its attended heads.
        """
        pooling = 2 * sum(self.pooled) * (3 if self.overlaps else 2)
        if not self.index_dim:
            return pooling + output_values + 3 * self.head_dim
        listed = self.listed(self.picks)
        copies = 2 if self.window else 1
        return pooling + output_values + 5 * listed + copies * listed * cell_values // ATTENTION_TILES

    def check(self) -> None:
        """Raise ValueError if the paged KV cache cannot hold such entries."""
        if self.ratio and PAGE_CELLS % self.ratio and self.ratio % PAGE_CELLS:
            raise ValueError(f"groups of {self.ratio} tokens must divide, or be made of, pages of {PAGE_CELLS}")
        if self.index_dim % 2:
            raise ValueError(f"the indexer's head size of {self.index_dim} must be even")
        if self.index_dim and self.picks < 1:
            raise ValueError(f"the indexer's budget must be at least one group of {self.ratio} tokens")
