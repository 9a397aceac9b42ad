"""Tokenizers, and the way back from tokens to text."""
