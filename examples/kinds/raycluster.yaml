# A head and two replicas of two hosts. It runs until it is deleted.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ray-cluster
  labels:
    kueue.x-k8s.io/queue-name: team
spec:
  headGroupSpec:
    template:
      spec:
        containers:
          - name: ray-head
            image: rayproject/ray:2.52.0
            resources:
              requests: {cpu: "1", memory: 2Gi}
  workerGroupSpecs:
    - groupName: gpus
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      numOfHosts: 2
      template:
        metadata:
          annotations:
            kueue.x-k8s.io/podset-preferred-topology: cloud.google.com/gce-topology-block
        spec:
          containers:
            - name: ray-worker
              image: rayproject/ray:2.52.0
              resources:
                limits: {nvidia.com/gpu: 8}
