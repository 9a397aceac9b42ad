"""Connections that carry frames between a worker and its gateways, its neighbours and its tensor-parallel peers."""
