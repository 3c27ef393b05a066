"""The changes that a workload goes through, from its submission to its end."""
