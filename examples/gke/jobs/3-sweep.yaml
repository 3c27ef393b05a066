# 24 machines are more than a subblock has, so it spans as few as it can.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: sweep-
  labels:
    kueue.x-k8s.io/queue-name: training
spec:
  parallelism: 24
  completions: 24
  completionMode: Indexed
  template:
    metadata:
      annotations:
        kueue.x-k8s.io/podset-preferred-topology: cloud.google.com/gce-topology-subblock
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, "60"]
          resources:
            requests:
              cpu: "200"
              memory: 2800Gi
            limits:
              nvidia.com/gpu: 8
