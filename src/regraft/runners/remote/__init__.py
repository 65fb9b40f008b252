"""A base model behind an HTTP API, which returns the log-probabilities of its most likely tokens."""
