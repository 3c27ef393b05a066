"""A cluster of real kubelets with containerd, in private namespaces of this machine."""
