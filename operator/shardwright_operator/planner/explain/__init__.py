"""Messages for users: why nothing fits, which nodes are left out, and why a plan would be slow."""
