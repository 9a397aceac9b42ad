"""The command's clients of a cluster and of its gateways."""
