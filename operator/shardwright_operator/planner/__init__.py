"""Deciding which layers go where. Nothing here does I/O."""
