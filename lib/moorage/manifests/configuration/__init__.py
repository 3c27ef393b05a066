"""Reads the objects that configure a cluster: Kueue's, Moorage's own and the access file."""
