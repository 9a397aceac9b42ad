"""The nodes and devices that a plan may use."""
