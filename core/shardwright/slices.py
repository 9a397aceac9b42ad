"""A shard's part of each of its layers, in a tensor-parallel group."""

from pydantic import Field

from shardwright.records import Record


class Slice(Record):
    start: int = Field(description="Its first part.")
    end: int = Field(description="The part after its last.")
    of: int = Field(description="How many parts the group shares.")
