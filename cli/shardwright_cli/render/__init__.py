"""The rendering of plans, models and answers for a terminal."""
