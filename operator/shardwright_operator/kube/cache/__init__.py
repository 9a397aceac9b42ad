"""The operator's view of the cluster, kept fresh by watches."""
