"""Training of experts."""
