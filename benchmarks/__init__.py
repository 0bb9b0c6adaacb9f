"""Speed measurements against PyTorch. See docs/speed.md."""
