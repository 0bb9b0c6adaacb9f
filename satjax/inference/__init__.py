"""What trained weights are used for: scores and probes."""
