"""The loop, optimiser, devices, checkpoints and logs."""
