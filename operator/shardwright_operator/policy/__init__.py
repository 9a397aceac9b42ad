"""The operator's policy: pure functions from what is observed to the next status. Start at `decide`."""
