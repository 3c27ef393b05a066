# A trainer and its inference servers are one workload, so neither holds GPUs without the other.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: learner
  labels:
    kueue.x-k8s.io/queue-name: team
    moorage.dev/group: rl
    moorage.dev/group-size: "2"
spec:
  runPolicy:
    cleanPodPolicy: Running
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template:
        metadata:
          annotations:
            kueue.x-k8s.io/podset-group-name: all
            kueue.x-k8s.io/podset-preferred-topology: cloud.google.com/gce-topology-block
        spec:
          containers:
            - name: pytorch
              image: example.com/trainer:1
              resources:
                limits: {nvidia.com/gpu: 8}
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template:
        metadata:
          annotations:
            kueue.x-k8s.io/podset-group-name: all
            kueue.x-k8s.io/podset-preferred-topology: cloud.google.com/gce-topology-block
        spec:
          containers:
            - name: pytorch
              image: example.com/trainer:1
              resources:
                limits: {nvidia.com/gpu: 8}
---
# Delete it when the trainer is done, which ends the workload.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollouts
  labels:
    kueue.x-k8s.io/queue-name: team
    moorage.dev/group: rl
    moorage.dev/group-size: "2"
spec:
  replicas: 2
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: rollouts}
  template:
    metadata:
      labels: {app: rollouts}
    spec:
      containers:
        - name: server
          image: example.com/server:1
          resources:
            limits: {nvidia.com/gpu: 8}
