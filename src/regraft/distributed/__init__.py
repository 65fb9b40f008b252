"""Process ranks and collective operations for torchrun jobs."""
