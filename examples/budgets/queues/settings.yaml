apiVersion: moorage.dev/v1alpha1
kind: Settings
metadata:
  name: default
spec:
  budgetWindow: 7d
  # An hour on an L4 costs a budget as much as nine minutes on an H100.
  gpuWeights: {h100: 1, a100: 0.5, l4: 0.15}
  # GKE labels a node with the start of its next host maintenance, in seconds since 1970.
  drainTimeLabels: [cloud.google.com/scheduled-maintenance-time]
