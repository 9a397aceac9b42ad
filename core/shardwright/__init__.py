"""What all parts agree on: the spec, plans, models and their sources, and the protocols between members."""
