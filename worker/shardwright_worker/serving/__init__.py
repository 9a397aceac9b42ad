"""The top of a worker: it keeps its assigned shards loaded, and runs the sessions that gateways open on them."""
