"""Pure builders of the Kubernetes objects that an InferenceCluster owns."""
