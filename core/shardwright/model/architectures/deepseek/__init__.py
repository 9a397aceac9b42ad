"""The DeepSeek architectures."""
