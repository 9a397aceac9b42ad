"""Where the last few tokens of a text occurred before, found in a time that does not grow with the text."""

import numpy as np

LENGTHS = (2, 3, 4, 8)  # of the n-grams that are looked for
_SEED, _MULTIPLIER, _WORD = 0x811C9DC5, 0x9E3779B1, 2**32 - 1
_SLOTS_PER_TOKEN = 16  # at the least, so that an n-gram seldom pushes another out
_LEAST_SLOTS = 2**15
_MOST_ONE_BY_ONE = 64  # with more new tokens than this, numpy is quicker to index them all again


class NgramIndex:
    """A hash table from each n-gram to where it last ended. A collision only loses a match, for a token or so."""

    def __init__(self) -> None:
        self._ends = np.zeros(0, np.int32).data  # a memoryview, which is quicker for single items
        self._shift, self._indexed = 0, 0

    def longest_match(self, tokens: list[int]) -> tuple[int, int]:
        """The length of the longest n-gram that ends `tokens` and occurred before, and where it ended then; or zeros.

        `tokens` may only grow from one call to the next.
        """
        count = len(tokens)
        if count - self._indexed > _MOST_ONE_BY_ONE or count * _SLOTS_PER_TOKEN > len(self._ends):
            self._rebuild(tokens[:-1])
        for end in range(self._indexed + 1, count):
            for _, slot in self._slots(tokens, end):
                self._ends[slot] = end
        found = 0, 0
        for length, slot in self._slots(tokens, count):
            end = self._ends[slot]
            if length <= end < count and tokens[end - length : end] == tokens[-length:]:
                found = length, end
            self._ends[slot] = count
        self._indexed = count
        return found

    def _slots(self, tokens: list[int], end: int) -> list[tuple[int, int]]:
        """The length and slot of each n-gram that ends there."""
        slots, hashed = [], _SEED
        for length, token in enumerate(reversed(tokens[max(end - LENGTHS[-1], 0) : end]), start=1):
            hashed = (hashed ^ token) * _MULTIPLIER & _WORD
            if length in LENGTHS:
                slots.append((length, hashed >> self._shift))
        return slots

    def _rebuild(self, tokens: list[int]) -> None:
        """What `_slots` would give for every end, all at once."""
        ids, count = np.array(tokens, np.uint32), len(tokens)
        bits = max((count + 1) * _SLOTS_PER_TOKEN, _LEAST_SLOTS - 1).bit_length()
        ends, hashed = np.zeros(2**bits, np.int32), np.full(count + 1, _SEED, np.uint32)
        self._shift, self._indexed = 32 - bits, count
        for length in range(1, min(LENGTHS[-1], count) + 1):
            hashed = (hashed[1:] ^ ids[: count - length + 1]) * np.uint32(_MULTIPLIER)  # for the ends from `length` on
            if length in LENGTHS:
                ends[hashed >> self._shift] = np.arange(length, count + 1)
        self._ends = ends.data
