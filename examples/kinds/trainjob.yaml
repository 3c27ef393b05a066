apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              template:
                metadata:
                  annotations:
                    kueue.x-k8s.io/podset-preferred-topology: cloud.google.com/gce-topology-block
                spec:
                  containers:
                    - name: node
                      image: example.com/trainer:1
---
# Its pods are those of the runtime above, in this number and size.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train-job
  labels:
    kueue.x-k8s.io/queue-name: team
spec:
  runtimeRef:
    name: torch
  trainer:
    numNodes: 4
    resourcesPerNode:
      limits: {nvidia.com/gpu: 8}
