"""The KV cache and the recurrent state that a shard keeps for requests."""
