"""A shard's part of each of its layers, in a tensor-parallel group."""

from pydantic import Field

from shardwright.records import Record


class Share(Record):
    """A run of equal parts, out of those that a tensor-parallel group divides among its ranks."""

    start: int = Field(description="The first part that this rank has.")
    end: int = Field(description="The end of this rank's range of parts, which is exclusive.")
    of: int = Field(description="How many parts the group divides among its ranks.")

    def among(self, units: int) -> range:
        """This share of a layer that has `units` units, which may be more than there are parts."""
        return range(self.start * units // self.of, self.end * units // self.of)

    def scaled(self, size: int, units: int) -> int:
        return size * len(self.among(units)) // units

    def __str__(self) -> str:
        return f"{self.end - self.start}/{self.of}"


class Slice(Record):
    """One rank's shares of the heads, the MLP and the vocabulary."""

    heads: Share = Field(
        description="The rank's share of the attention or recurrent heads, in whole groups that share a KV head."
    )
    feed: Share = Field(
        description="The rank's share of the intermediate size of the MLP and of each expert, in whole quantization "
        "blocks."
    )
    vocabulary: Share = Field(description="The rank's share of the rows of the embedding and the LM head.")

    def __str__(self) -> str:
        return f"{self.heads} of the heads, {self.feed} of the width"


VOCABULARY_UNIT = 16  # ids; the kernels take rows in tiles of this many


def vocabulary_units(vocab_size: int) -> int:
    return max(vocab_size // VOCABULARY_UNIT, 1)


def token_ids(share: Share, vocab_size: int) -> range:
    units = share.among(vocabulary_units(vocab_size))
    return range(units.start * VOCABULARY_UNIT, vocab_size if share.end == share.of else units.stop * VOCABULARY_UNIT)
