"""Overlays: their stored format, compatibility checks, forward hooks and merging."""
