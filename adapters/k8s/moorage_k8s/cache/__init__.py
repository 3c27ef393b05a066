"""The adapter's copy of the cluster, filled by informers."""
