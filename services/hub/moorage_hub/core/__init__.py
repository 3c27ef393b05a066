"""What the hub decides, with no I/O and no clock."""
