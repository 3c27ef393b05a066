# Two whole machines in one subblock.
apiVersion: batch/v1
kind: Job
metadata:
  name: urgent
spec:
  parallelism: 2
  completions: 2
  completionMode: Indexed
  template:
    metadata:
      annotations:
        kueue.x-k8s.io/podset-required-topology: cloud.google.com/gce-topology-subblock
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: busybox:1.37
          resources:
            limits:
              nvidia.com/gpu: 8
