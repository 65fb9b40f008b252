"""Self-training: teachers give pseudo-labels to the texts of a new domain, and a student is trained on them."""
