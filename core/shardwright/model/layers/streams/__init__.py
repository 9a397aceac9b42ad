"""The kinds of hyper-connection, and what else works on several residual streams at once."""
