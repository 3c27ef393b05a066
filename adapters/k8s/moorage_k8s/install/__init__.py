"""Puts what Moorage needs into a cluster."""
