"""The code of tools/gpu-check, which docs/gpu-check.md describes.

The stages `gather`, `build` and `pack` need only the standard library. `tests`, `models` and `compare` run in the
virtual environment that `environment` makes from the gathered wheels.
"""
