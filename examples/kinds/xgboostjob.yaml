# Four nodes, which start together. With any restartPolicy but ExitCode, its operator fails the job when a pod is lost.
apiVersion: kubeflow.org/v1
kind: XGBoostJob
metadata:
  name: xgboost
  labels:
    kueue.x-k8s.io/queue-name: team
spec:
  runPolicy:
    cleanPodPolicy: Running
  xgbReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: ExitCode
      template:
        metadata:
          annotations:
            kueue.x-k8s.io/podset-group-name: all
            kueue.x-k8s.io/podset-preferred-topology: cloud.google.com/gce-topology-block
        spec:
          containers:
            - name: xgboost
              image: example.com/trainer:1
              resources:
                limits: {nvidia.com/gpu: 8}
    Worker:
      replicas: 3
      restartPolicy: ExitCode
      template:
        metadata:
          annotations:
            kueue.x-k8s.io/podset-group-name: all
            kueue.x-k8s.io/podset-preferred-topology: cloud.google.com/gce-topology-block
        spec:
          containers:
            - name: xgboost
              image: example.com/trainer:1
              resources:
                limits: {nvidia.com/gpu: 8}
