"""Binding a kernel to its arguments, and running it."""
