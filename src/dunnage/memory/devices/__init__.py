"""GPUs, real and simulated, with their streams and pools."""
