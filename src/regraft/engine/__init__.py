"""The inference engine: continuous batching over a weighted sum of models' logits."""
