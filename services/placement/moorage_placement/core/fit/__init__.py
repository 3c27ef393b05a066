"""Chooses nodes for a gang from what is free."""
