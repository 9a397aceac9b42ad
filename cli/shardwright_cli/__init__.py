"""The `shardwright` command, which is also a kubectl plugin."""
