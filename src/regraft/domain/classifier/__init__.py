"""Sequence classifiers: loading, tokenization, inference and training."""
