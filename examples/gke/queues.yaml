# Quota for 100 machines of 224 CPUs, 2944Gi and 8 GPUs.
apiVersion: kueue.x-k8s.io/v1beta1
kind: ClusterQueue
metadata:
  name: gpu-fleet
spec:
  namespaceSelector: {}
  resourceGroups:
    - coveredResources: [cpu, memory, nvidia.com/gpu]
      flavors:
        - name: gpu-nodes
          resources:
            - name: cpu
              nominalQuota: 22400
            - name: memory
              nominalQuota: 294400Gi
            - name: nvidia.com/gpu
              nominalQuota: 800
---
apiVersion: kueue.x-k8s.io/v1beta1
kind: LocalQueue
metadata:
  name: training
  namespace: default
spec:
  clusterQueue: gpu-fleet
