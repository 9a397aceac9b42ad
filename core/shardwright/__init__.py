"""What all parts agree on: the spec, plans, the planner, model headers and the wire protocol."""
