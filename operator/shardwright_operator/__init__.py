"""Observe, decide, apply: on Kubernetes or on local processes."""
