"""A module for each verb of the `shardwright` command."""
