"""The waiting workloads: their order, their choices of flavors, and what wakes them."""
