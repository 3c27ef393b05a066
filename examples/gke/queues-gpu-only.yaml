# Use in place of queues.yaml. The quota is too large to matter, so only free nodes limit what runs.
apiVersion: kueue.x-k8s.io/v1beta1
kind: ClusterQueue
metadata:
  name: gpu-fleet
spec:
  namespaceSelector: {}
  resourceGroups:
    - coveredResources: [nvidia.com/gpu]
      flavors:
        - name: gpu-nodes
          resources:
            - name: nvidia.com/gpu
              nominalQuota: 10000000
---
apiVersion: kueue.x-k8s.io/v1beta1
kind: LocalQueue
metadata:
  name: training
  namespace: default
spec:
  clusterQueue: gpu-fleet
