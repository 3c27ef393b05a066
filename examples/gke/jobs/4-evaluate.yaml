# Two pods of 4 GPUs on one host.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: evaluate-
  labels:
    kueue.x-k8s.io/queue-name: training
spec:
  parallelism: 2
  completions: 2
  completionMode: Indexed
  template:
    metadata:
      annotations:
        kueue.x-k8s.io/podset-required-topology: cloud.google.com/gce-topology-host
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, "60"]
          resources:
            requests:
              cpu: "100"
              memory: 1400Gi
            limits:
              nvidia.com/gpu: 4
