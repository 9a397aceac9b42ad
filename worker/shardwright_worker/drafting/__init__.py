"""Drafting tokens for speculative decoding on the last shard, with a draft model or with MTP layers."""
