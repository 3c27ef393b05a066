"""Everything that admission knows, and the indexes over it."""
