"""Rebuilding a tokenizer from a GGUF file's header."""
