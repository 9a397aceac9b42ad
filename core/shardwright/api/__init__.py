"""The InferenceCluster resource: its spec, its status and the plans in that."""
