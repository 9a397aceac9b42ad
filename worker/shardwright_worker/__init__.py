"""Holds a range of layers and runs it on ggml."""
