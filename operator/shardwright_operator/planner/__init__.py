"""The planner, which decides which layers go on which devices. It does no I/O.

Its modules are layers, each of which imports only from those after it: `memo` and `replicas`, `planner`, `overlap` and
`explain`, `layouts`, `request`, `tensor_parallel`, `strategies`, `search`, `cost`, `inventory`.
"""
