# Needs 6 of the queue's 8 GPUs for a moment, so the training Job must make way.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: urgent-
  labels:
    kueue.x-k8s.io/queue-name: training
    kueue.x-k8s.io/priority-class: urgent
spec:
  completions: 3
  parallelism: 3
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, "2"]
          resources:
            limits:
              nvidia.com/gpu: 2
