"""Sources, sampling, batches, augmentation, statistics and the demo scenes."""
