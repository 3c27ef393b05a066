"""Turns Kubernetes and Kueue manifests, and node tables, into domain values."""
