"""The request and response shapes of each client API."""
