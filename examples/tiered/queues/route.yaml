# The one name that developers need. High spend adds on-demand to the end of each lane.
apiVersion: moorage.dev/v1alpha1
kind: Route
metadata:
  name: gpu
spec:
  defaults: {spend: low, preemptible: true, priority: normal}
  rules:
    # Work that must not be evicted. LocalQueue/guaranteed is the one in the workload's own namespace.
    - labels: {preemptible: false, spend: low}
      nodes: Single
      queues: [LocalQueue/guaranteed, shared-single]
    - labels: {preemptible: false, spend: high}
      nodes: Single
      queues: [LocalQueue/guaranteed, shared-single, on-demand]
    - labels: {preemptible: false, spend: low}
      nodes: Multiple
      queues: [LocalQueue/guaranteed, shared-multi]
    - labels: {preemptible: false, spend: high}
      nodes: Multiple
      queues: [LocalQueue/guaranteed, shared-multi, on-demand]

    # Preemptible work on one node, by priority.
    - labels: {preemptible: true, priority: high, spend: low}
      nodes: Single
      queues: [preemptible-high]
      priorityClass: high
    - labels: {preemptible: true, priority: high, spend: high}
      nodes: Single
      queues: [preemptible-high, on-demand]
      priorityClass: high
    - labels: {preemptible: true, priority: normal, spend: low}
      nodes: Single
      queues: [preemptible-normal]
      priorityClass: normal
    - labels: {preemptible: true, priority: normal, spend: high}
      nodes: Single
      queues: [preemptible-normal, on-demand]
      priorityClass: normal
    - labels: {preemptible: true, priority: low, spend: low}
      nodes: Single
      queues: [preemptible-low]
      priorityClass: low
    - labels: {preemptible: true, priority: low, spend: high}
      nodes: Single
      queues: [preemptible-low, on-demand]
      priorityClass: low

    # Preemptible work on several nodes comes last, whatever priority it asks for.
    - labels: {preemptible: true, spend: low}
      nodes: Multiple
      queues: [best-effort]
      priorityClass: best-effort
    - labels: {preemptible: true, spend: high}
      nodes: Multiple
      queues: [best-effort, on-demand]
      priorityClass: best-effort
