"""A CPU's time model: a kernel's loops are counted, and each count has a unit cost."""
