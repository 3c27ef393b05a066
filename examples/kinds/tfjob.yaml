# Four nodes, which start together. Without enableDynamicWorker, its operator fails the job when a worker is lost.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: tensorflow
  labels:
    kueue.x-k8s.io/queue-name: team
spec:
  enableDynamicWorker: true
  runPolicy:
    cleanPodPolicy: Running
  tfReplicaSpecs:
    Chief:
      replicas: 1
      restartPolicy: OnFailure
      template:
        metadata:
          annotations:
            kueue.x-k8s.io/podset-group-name: all
            kueue.x-k8s.io/podset-preferred-topology: cloud.google.com/gce-topology-block
        spec:
          containers:
            - name: tensorflow
              image: example.com/trainer:1
              resources:
                limits: {nvidia.com/gpu: 8}
    Worker:
      replicas: 3
      restartPolicy: OnFailure
      template:
        metadata:
          annotations:
            kueue.x-k8s.io/podset-group-name: all
            kueue.x-k8s.io/podset-preferred-topology: cloud.google.com/gce-topology-block
        spec:
          containers:
            - name: tensorflow
              image: example.com/trainer:1
              resources:
                limits: {nvidia.com/gpu: 8}
