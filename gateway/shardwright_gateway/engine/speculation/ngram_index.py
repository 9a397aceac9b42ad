"""An index that finds where a text's last few tokens occurred before, in a time that does not grow with the text."""

import numpy as np

NGRAM_LENGTHS = (2, 3, 4, 8)
_HASH_SEED = 0x811C9DC5
_HASH_MULTIPLIER = 0x9E3779B1
_HASH_BITS = 32
_HASH_MASK = 2**_HASH_BITS - 1
_MIN_BUCKETS_PER_TOKEN = 16  # so that an n-gram seldom pushes another out
_MIN_BUCKETS = 2**15
_MAX_INCREMENTAL_TOKENS = 64  # with more new tokens than this, numpy is quicker to index them all again


class NgramIndex:
    """A hash table from each n-gram to where it last ended. A collision only loses a match, for a token or so."""

    def __init__(self) -> None:
        self._ends = np.zeros(0, np.int32).data  # a memoryview, which is quicker for single items
        self._shift = 0  # a hash's top bits are its bucket
        self._indexed = 0  # how many tokens

    def longest_match(self, tokens: list[int]) -> tuple[int, int]:
        """Finds the longest n-gram that ends `tokens` and occurred before. Returns its length and where it ended then.

        Both are 0 if there is none. `tokens` may only grow from one call to the next.
        """
        count = len(tokens)
        if count - self._indexed > _MAX_INCREMENTAL_TOKENS or count * _MIN_BUCKETS_PER_TOKEN > len(self._ends):
            self._rebuild(tokens[:-1])
        for end in range(self._indexed + 1, count):
            for _, bucket in self._buckets(tokens, end):
                self._ends[bucket] = end
        match = 0, 0
        for length, bucket in self._buckets(tokens, count):
            end = self._ends[bucket]
            if length <= end < count and tokens[end - length : end] == tokens[-length:]:
                match = length, end
            self._ends[bucket] = count
        self._indexed = count
        return match

    def _buckets(self, tokens: list[int], end: int) -> list[tuple[int, int]]:
        """Returns the length and the bucket of each n-gram that ends at `end`."""
        buckets = []
        hashed = _HASH_SEED
        start = max(end - NGRAM_LENGTHS[-1], 0)
        for length, token in enumerate(reversed(tokens[start:end]), start=1):
            hashed = (hashed ^ token) * _HASH_MULTIPLIER & _HASH_MASK
            if length in NGRAM_LENGTHS:
                buckets.append((length, hashed >> self._shift))
        return buckets

    def _rebuild(self, tokens: list[int]) -> None:
        """Fills a new table with what `_buckets` would give for every end, all at once."""
        ids = np.array(tokens, np.uint32)
        count = len(tokens)
        bits = max((count + 1) * _MIN_BUCKETS_PER_TOKEN, _MIN_BUCKETS - 1).bit_length()
        self._shift = _HASH_BITS - bits
        self._indexed = count
        ends = np.zeros(2**bits, np.int32)
        hashes = np.full(count + 1, _HASH_SEED, np.uint32)
        for length in range(1, min(NGRAM_LENGTHS[-1], count) + 1):
            # There is one hash for each end from `length` on.
            hashes = (hashes[1:] ^ ids[: count - length + 1]) * np.uint32(_HASH_MULTIPLIER)
            if length in NGRAM_LENGTHS:
                ends[hashes >> self._shift] = np.arange(length, count + 1)
        self._ends = ends.data
