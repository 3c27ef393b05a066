# Each group of four nodes is a workload, in a block that no other group shares.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: serve
  labels:
    kueue.x-k8s.io/queue-name: team
  annotations:
    leaderworkerset.sigs.k8s.io/exclusive-topology: cloud.google.com/gce-topology-block
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 4
    leaderTemplate:
      spec:
        containers:
          - name: server
            image: example.com/server:1
            command: [serve, --leader]
            resources:
              limits: {nvidia.com/gpu: 8}
    workerTemplate:
      spec:
        containers:
          - name: server
            image: example.com/server:1
            resources:
              limits: {nvidia.com/gpu: 8}
