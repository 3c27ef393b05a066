"""Loops that run beside the reconciler, one for each other object that the adapter writes."""
