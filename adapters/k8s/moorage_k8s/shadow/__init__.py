"""Shadow mode: follows what Kueue decides, and writes nothing to the cluster."""
