"""Logits processing and token sampling."""
