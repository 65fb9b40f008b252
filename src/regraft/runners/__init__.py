"""Model runners: each executes one model's forward pass for the engine."""
