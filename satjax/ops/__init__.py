"""Array operations, and all code that depends on the backend."""
