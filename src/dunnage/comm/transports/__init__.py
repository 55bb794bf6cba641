"""The ways in which values travel between two ranks. interface.py says what each must do."""
