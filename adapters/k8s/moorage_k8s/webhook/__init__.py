"""Applies the mutating admission policies for an API server that cannot."""
