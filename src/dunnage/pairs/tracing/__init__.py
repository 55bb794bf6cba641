"""From a Python function of two bodies to a program, and to its derivatives."""
