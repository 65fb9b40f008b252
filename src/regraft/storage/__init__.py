"""Atomic writes, content hashes, artifact metadata and result caches. Imports no torch."""
