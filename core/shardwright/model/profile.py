"""What a model weighs, part by part: all that the planner knows of it."""

from shardwright.records import Record
from shardwright.spec import Precision

Sizes = dict[Precision, int]


class LayerProfile(Record):
    weights: Sizes
    cache_bytes_per_token: int


class ModelProfile(Record):
    layers: list[LayerProfile]
    embedding: Sizes
    head: Sizes
    tied: Sizes  # what is saved when one shard holds both
    staging: Sizes  # the largest weight that has to be whole before it is handed to ggml
    working_bytes_per_token: int
    vocab_size: int
    max_seq_len: int
