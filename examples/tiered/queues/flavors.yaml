# Paid for whether it is used or not.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: reserved
spec:
  nodeLabels:
    cloud.google.com/gke-nodepool: reserved
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
---
# Cheap, and the cloud may take it back.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: spot
spec:
  nodeLabels:
    cloud.google.com/gke-nodepool: spot
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
---
# Paid for by the hour.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: flex-start
spec:
  nodeLabels:
    cloud.google.com/gke-nodepool: flex-start
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
