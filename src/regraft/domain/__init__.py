"""Domain shift: moves a classifier to a new domain through its embeddings."""
