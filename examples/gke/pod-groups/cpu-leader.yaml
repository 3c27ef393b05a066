# Two workers and a leader without GPUs, in one block. The leader may have any index.
apiVersion: v1
kind: Pod
metadata:
  generateName: cpu-leader-worker-
  labels:
    kueue.x-k8s.io/queue-name: training
    kueue.x-k8s.io/pod-group-name: cpu-leader
    kueue.x-k8s.io/pod-group-pod-index: "0"
  annotations:
    kueue.x-k8s.io/pod-group-total-count: "3"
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
---
apiVersion: v1
kind: Pod
metadata:
  generateName: cpu-leader-worker-
  labels:
    kueue.x-k8s.io/queue-name: training
    kueue.x-k8s.io/pod-group-name: cpu-leader
    kueue.x-k8s.io/pod-group-pod-index: "1"
  annotations:
    kueue.x-k8s.io/pod-group-total-count: "3"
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
---
apiVersion: v1
kind: Pod
metadata:
  generateName: cpu-leader-head-
  labels:
    kueue.x-k8s.io/queue-name: training
    kueue.x-k8s.io/pod-group-name: cpu-leader
    kueue.x-k8s.io/pod-group-pod-index: "2"
  annotations:
    kueue.x-k8s.io/pod-group-total-count: "3"
    kueue.x-k8s.io/podset-required-topology: cloud.google.com/gce-topology-block
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, "60"]
      resources:
        requests:
          cpu: "4"
          memory: 16Gi
