"""The worker: a process that holds a range of a model's layers and runs it on ggml."""
