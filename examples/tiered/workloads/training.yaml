# It fills the team's own guarantee.
apiVersion: batch/v1
kind: Job
metadata:
  name: finetune
  namespace: vision
  labels:
    moorage.dev/route: gpu
    moorage.dev/preemptible: "false"
spec:
  parallelism: 2
  completions: 2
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
          command: [sleep, "600"]
          resources:
            limits:
              nvidia.com/gpu: 8
---
# Too large for the team's guarantee, so it uses the shared one.
apiVersion: batch/v1
kind: Job
metadata:
  name: pretrain
  namespace: vision
  labels:
    moorage.dev/route: gpu
    moorage.dev/preemptible: "false"
spec:
  parallelism: 4
  completions: 4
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
          command: [sleep, "600"]
          resources:
            limits:
              nvidia.com/gpu: 8
---
# One trial of a sweep, which gives way to other work on one node.
apiVersion: batch/v1
kind: Job
metadata:
  name: sweep
  namespace: speech
  labels:
    moorage.dev/route: gpu
    moorage.dev/preemptible: "true"
    moorage.dev/priority: low
spec:
  parallelism: 1
  completions: 1
  completionMode: Indexed
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, "600"]
          resources:
            limits:
              nvidia.com/gpu: 4
---
# It runs on whatever is idle.
apiVersion: batch/v1
kind: Job
metadata:
  name: ablation
  namespace: speech
  labels:
    moorage.dev/route: gpu
    moorage.dev/preemptible: "true"
spec:
  parallelism: 2
  completions: 2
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
          command: [sleep, "600"]
          resources:
            limits:
              nvidia.com/gpu: 8
