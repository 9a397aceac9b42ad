"""The client APIs. Each is a thin translation of its request into a GenerationRequest, and of deltas into its reply."""
