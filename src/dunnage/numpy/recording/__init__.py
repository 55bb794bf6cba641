"""Arrays, their memory, and the statements that wait to run."""
