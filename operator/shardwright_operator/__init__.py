"""The operator, which reconciles InferenceClusters on Kubernetes or as local processes."""
