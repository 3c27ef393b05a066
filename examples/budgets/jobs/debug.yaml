# One GPU for at most 15 minutes of protection goes through the fast lane.
apiVersion: batch/v1
kind: Job
metadata:
  name: debug
  labels:
    moorage.dev/queue: user-140
    moorage.dev/min-runtime: 15m
spec:
  parallelism: 1
  completions: 1
  completionMode: Indexed
  template:
    spec:
      restartPolicy: Never
      nodeSelector:
        cloud.google.com/gke-accelerator: nvidia-l4
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, "600"]
          resources:
            limits:
              nvidia.com/gpu: 1
