"""Split tensors: one dispatch loop, and a rule for each operation that need not gather."""
