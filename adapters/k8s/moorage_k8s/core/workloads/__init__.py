"""Assembles job objects into the workloads that admission is told of."""
