"""Showing plans, models and answers in a terminal."""
