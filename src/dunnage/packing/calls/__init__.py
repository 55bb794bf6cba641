"""Binding a batch to the structure of its arrays, and running it at their addresses."""
