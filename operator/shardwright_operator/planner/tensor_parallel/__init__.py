"""Planning tensor-parallel groups."""
