"""Structured output: holding an answer to a JSON schema or a tool call."""
