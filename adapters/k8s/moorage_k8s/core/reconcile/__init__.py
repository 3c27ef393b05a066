"""The reconcile step for one workload: what to write to the cluster, and what to report."""
