# It takes the lab's slice of four hours.
apiVersion: batch/v1
kind: Job
metadata:
  name: finetune
  labels:
    moorage.dev/queue: user-092
spec:
  parallelism: 1
  completions: 1
  completionMode: Indexed
  template:
    spec:
      restartPolicy: Never
      nodeSelector:
        cloud.google.com/gke-accelerator: nvidia-a100-80gb
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, "600"]
          resources:
            limits:
              nvidia.com/gpu: 8
