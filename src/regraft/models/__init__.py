"""Checkpoints: resolving, fingerprinting, loading and prepacking them."""
