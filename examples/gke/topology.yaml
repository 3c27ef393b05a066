apiVersion: kueue.x-k8s.io/v1alpha1
kind: Topology
metadata:
  name: gke-default
spec:
  levels:
    - nodeLabel: cloud.google.com/gce-topology-block
    - nodeLabel: cloud.google.com/gce-topology-subblock
    - nodeLabel: cloud.google.com/gce-topology-host
    - nodeLabel: kubernetes.io/hostname
---
apiVersion: kueue.x-k8s.io/v1beta1
kind: ResourceFlavor
metadata:
  name: gpu-nodes
spec:
  nodeLabels:
    cloud.google.com/gke-nodepool: gpu-pool
  topologyName: gke-default
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule
