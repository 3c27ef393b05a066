# It must stay up, and is worth paying for if the reserved GPUs are taken.
apiVersion: v1
kind: Pod
metadata:
  name: transcribe
  namespace: speech
  labels:
    moorage.dev/route: gpu
    moorage.dev/preemptible: "false"
    moorage.dev/spend: high
spec:
  restartPolicy: Always
  containers:
    - name: main
      image: busybox:1.37
      command: [httpd, -f, -p, "8080"]
      resources:
        limits:
          nvidia.com/gpu: 8
---
# A staging copy, which may be evicted.
apiVersion: v1
kind: Pod
metadata:
  name: transcribe-staging
  namespace: speech
  labels:
    moorage.dev/route: gpu
    moorage.dev/preemptible: "true"
spec:
  restartPolicy: Always
  containers:
    - name: main
      image: busybox:1.37
      command: [httpd, -f, -p, "8080"]
      resources:
        limits:
          nvidia.com/gpu: 2
