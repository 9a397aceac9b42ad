"""The weight cache on a node's disk."""
