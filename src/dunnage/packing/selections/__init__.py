"""The ways to name part of an array."""
