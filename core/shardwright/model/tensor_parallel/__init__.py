"""Cutting weights for the ranks of a tensor-parallel group. Each kind of layer says where its own are cut."""
