"""A blueprint as ggml graphs. Precision is a property of a matrix, and unknown here."""
