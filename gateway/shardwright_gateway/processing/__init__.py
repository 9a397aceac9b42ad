"""Input and output processing: from a request to tokens, and from tokens to an answer."""
