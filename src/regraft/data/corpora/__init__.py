"""Readers for published corpora in their distributed formats."""
