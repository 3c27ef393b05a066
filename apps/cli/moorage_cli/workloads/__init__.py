"""Commands that submit, change and explain workloads."""
