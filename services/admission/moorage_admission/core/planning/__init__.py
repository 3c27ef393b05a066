"""Turns a waiting workload into requests to placement, and their answers into a decision or a reason to wait."""
