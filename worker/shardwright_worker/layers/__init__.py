"""A blueprint's layers as ggml graphs, a file for each kind. Precision is a property of a matrix, and unknown here."""
