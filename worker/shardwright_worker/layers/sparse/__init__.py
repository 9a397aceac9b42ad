"""The graphs of the kinds of sparse attention. What they share is behind `SparseAccess`."""
