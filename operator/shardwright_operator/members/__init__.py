"""The operator's contact with running workers and gateways."""
