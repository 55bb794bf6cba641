"""Particle files."""
