"""Runs the Jobs of a management cluster in the members of a hub, as copies."""
