"""Chooses victims: the least lost work that makes room for a gang."""
