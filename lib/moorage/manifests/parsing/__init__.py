"""Reads YAML, JSON and CSV, and the values in them, with errors that say where they are."""
