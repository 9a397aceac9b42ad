"""Readers of the GGUF and safetensors file formats."""
