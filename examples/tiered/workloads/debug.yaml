# A shell on one GPU, ahead of other preemptible work, for at most four hours.
apiVersion: v1
kind: Pod
metadata:
  name: debug
  namespace: vision
  labels:
    moorage.dev/route: gpu
    moorage.dev/preemptible: "true"
    moorage.dev/priority: high
    kueue.x-k8s.io/max-exec-time-seconds: "14400"
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, infinity]
      resources:
        limits:
          nvidia.com/gpu: 1
