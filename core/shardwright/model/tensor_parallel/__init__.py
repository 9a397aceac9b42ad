"""Cutting layers and their weights for the ranks of a tensor-parallel group."""
