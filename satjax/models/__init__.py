"""Linen modules with plain fields. They never see a config or a file."""
