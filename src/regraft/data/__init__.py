"""Users' files, in and out. Knows nothing of torch."""
