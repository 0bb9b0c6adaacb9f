"""Fused Triton kernels. `satjax.ops.fused` calls them, and holds the XLA form of each."""
