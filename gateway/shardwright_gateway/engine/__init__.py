"""Scheduling prefill and decode steps on a model's replicas."""
