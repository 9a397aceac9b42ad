"""The Kubernetes side of the operator: the manager, its cache, and the objects that it applies."""
