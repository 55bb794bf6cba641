"""How an array is cut: devices, shares, and the speeds that balance them."""
