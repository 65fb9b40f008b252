"""Proxy tuning: steer a big language model by the difference between two small ones."""
