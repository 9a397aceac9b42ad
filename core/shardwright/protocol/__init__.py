"""What the operator, gateways and workers send each other."""
