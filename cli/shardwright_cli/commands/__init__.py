"""The subcommands of `shardwright`, one module for each."""
