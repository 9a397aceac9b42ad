"""Running steps through a loaded shard."""
