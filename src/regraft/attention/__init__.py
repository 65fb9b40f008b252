"""Attention backends and the paged KV cache."""
