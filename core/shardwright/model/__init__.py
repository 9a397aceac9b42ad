"""Reading a model: where its tensors are, what layers they make up, and how much memory those take."""
