"""The platform of `shardwright run`, where an InferenceCluster's members are processes on this machine."""
