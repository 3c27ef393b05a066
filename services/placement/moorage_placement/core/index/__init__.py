"""The fleet as arrays, with the indexes that make a search quick."""
