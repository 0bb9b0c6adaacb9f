"""Rasters and their georeferencing, with NumPy and rasterio and never JAX."""
