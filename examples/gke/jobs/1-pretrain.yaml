# 40 machines in one block, or it waits.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: pretrain-
  labels:
    kueue.x-k8s.io/queue-name: training
spec:
  parallelism: 40
  completions: 40
  completionMode: Indexed
  template:
    metadata:
      annotations:
        kueue.x-k8s.io/podset-required-topology: cloud.google.com/gce-topology-block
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
