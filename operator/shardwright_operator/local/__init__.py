"""Running an InferenceCluster as processes on this machine."""
