"""Models for other runtimes, each checked against the JAX model."""
