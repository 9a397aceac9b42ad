"""What every Shardwright process needs to run: servers, TLS, probes, logs and metrics."""
