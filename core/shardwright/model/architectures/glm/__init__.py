"""The GLM architectures."""
