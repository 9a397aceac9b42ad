"""The links that carry steps from worker to worker."""
