"""What the cores of admission and of the hub share. It does no I/O, and is no public API."""
