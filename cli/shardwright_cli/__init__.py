"""The shardwright command."""
