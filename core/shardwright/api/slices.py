"""A shard's part of each of its layers, in a tensor-parallel group."""

from pydantic import Field

from shardwright.records import Record


class Share(Record):
    """A run of equal parts, out of those that a tensor-parallel group divides among its ranks."""

    start: int = Field(description="Its first part.")
    end: int = Field(description="The part after its last.")
    of: int = Field(description="How many parts the group shares.")

    def among(self, units: int) -> range:
        """This share of a layer that has `units` units, which may be more than there are parts."""
        return range(self.start * units // self.of, self.end * units // self.of)

    def scaled(self, size: int, units: int) -> int:
        return size * len(self.among(units)) // units

    def __str__(self) -> str:
        return f"{self.end - self.start}/{self.of}"


class Slice(Record):
    """One rank's shares of the heads, the MLP and the vocabulary."""

    heads: Share = Field(description="Of the attention or recurrent heads, in whole key-value groups.")
    feed: Share = Field(description="Of the width of the MLP and of each expert, in whole quantization blocks.")
    vocabulary: Share = Field(description="Of the rows of the embeddings and the output head.")

    def __str__(self) -> str:
        return f"{self.heads} of the heads, {self.feed} of the width"


VOCABULARY_UNIT = 16  # ids; the kernels take rows in tiles of this many


def vocabulary_units(vocab_size: int) -> int:
    return max(vocab_size // VOCABULARY_UNIT, 1)


def token_ids(share: Share, vocab_size: int) -> range:
    units = share.among(vocabulary_units(vocab_size))
    return range(units.start * VOCABULARY_UNIT, vocab_size if share.end == share.of else units.stop * VOCABULARY_UNIT)
