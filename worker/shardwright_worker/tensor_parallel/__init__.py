"""The communication between the ranks of a tensor-parallel group within a step."""
