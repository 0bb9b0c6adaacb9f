"""What is learnt: each task is a few pure functions on the one training loop."""
