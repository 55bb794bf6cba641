"""NumPy's functions and methods on our arrays."""
