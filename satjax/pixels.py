"""What the readers of labels and the tasks agree on."""

IGNORED = 255  # The label of a pixel that is neither learned from nor scored. Classes are numbered from 0.
