"""Views of any library's arrays, and Dunnage's own arrays."""
