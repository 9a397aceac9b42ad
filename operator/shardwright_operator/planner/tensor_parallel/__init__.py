"""The planning of tensor-parallel groups: their members, each rank's slice, and their layers."""
