"""Teachers: sources of class scores or features for unlabeled texts, from which self-training derives its labels."""
