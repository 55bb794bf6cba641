"""What kernels cannot do on split arrays, as functions on their blocks and moves between those."""
