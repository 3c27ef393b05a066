"""A private Postgres and a local Kubernetes control plane with pretend kubelets or real ones."""
