"""The HTTP server that clients talk to, with its routes and middleware."""
