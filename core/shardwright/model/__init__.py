"""Reading a model: where its files are, what they hold, and what that weighs."""
