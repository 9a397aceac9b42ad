"""Reaching a cluster and its gateways."""
