"""Running InferenceClusters on Kubernetes."""
