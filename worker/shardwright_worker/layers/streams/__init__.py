"""The graphs of the kinds in `shardwright.model.layers.streams`."""
