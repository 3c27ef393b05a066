# Each team's guarantee. It never borrows, so nobody can evict its work, and it takes back whatever it has lent.
# To add a team, copy these three objects. The route needs no change.
apiVersion: v1
kind: Namespace
metadata:
  name: vision
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: vision
spec:
  cohortName: fleet
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: vision}
  preemption:
    reclaimWithinCohort: Any
  resourceGroups:
    - coveredResources: [nvidia.com/gpu]
      flavors:
        - name: reserved
          resources:
            - {name: nvidia.com/gpu, nominalQuota: 16, borrowingLimit: 0}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: guaranteed
  namespace: vision
spec:
  clusterQueue: vision
---
apiVersion: v1
kind: Namespace
metadata:
  name: speech
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: speech
spec:
  cohortName: fleet
  namespaceSelector:
    matchLabels: {kubernetes.io/metadata.name: speech}
  preemption:
    reclaimWithinCohort: Any
  resourceGroups:
    - coveredResources: [nvidia.com/gpu]
      flavors:
        - name: reserved
          resources:
            - {name: nvidia.com/gpu, nominalQuota: 16, borrowingLimit: 0}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: guaranteed
  namespace: speech
spec:
  clusterQueue: speech
