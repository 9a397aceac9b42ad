"""The planner, which decides which layers go on which devices. It does no I/O.

`planner` is the entry point. The import contracts in pyproject.toml list the layers beneath it.
"""
