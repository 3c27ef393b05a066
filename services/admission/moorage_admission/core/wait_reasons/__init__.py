"""The reasons for which a workload waits, and which of several to give."""
