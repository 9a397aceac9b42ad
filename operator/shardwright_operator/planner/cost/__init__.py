"""What a placement costs in memory and time."""
