# After the others, quota allows 27 more machines, but no block has that many free. It waits.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: distill-
  labels:
    kueue.x-k8s.io/queue-name: training
spec:
  parallelism: 27
  completions: 27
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
