"""Moorage's shared library: the model, manifest readers, client and serving code."""
