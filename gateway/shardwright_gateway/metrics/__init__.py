"""What the gateway counts and times."""
