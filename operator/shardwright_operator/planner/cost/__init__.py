"""The cost model: what a shard takes in memory and in time."""
