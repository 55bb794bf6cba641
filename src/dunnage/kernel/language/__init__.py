"""What a kernel is written in."""
