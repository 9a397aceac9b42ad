"""The inventory: the nodes and devices that a plan may use."""
