"""Loading a shard's weights on to its device."""
