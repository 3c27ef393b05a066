# Eight nodes in one subblock, for the longest slice that the lab allows.
apiVersion: batch/v1
kind: Job
metadata:
  name: pretrain
  labels:
    moorage.dev/queue: user-017
    moorage.dev/min-runtime: 8h
    moorage.dev/checkpoint-interval: 30m
spec:
  parallelism: 8
  completions: 8
  completionMode: Indexed
  template:
    metadata:
      annotations:
        kueue.x-k8s.io/podset-required-topology: cloud.google.com/gce-topology-subblock
    spec:
      restartPolicy: Never
      nodeSelector:
        cloud.google.com/gke-accelerator: nvidia-h100-80gb
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, "600"]
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: notice, mountPath: /etc/moorage}
      # The file is empty until the pod has notice, and then holds the time at which it must go.
      volumes:
        - name: notice
          downwardAPI:
            items:
              - path: leave-at
                fieldRef:
                  fieldPath: metadata.annotations['moorage.dev/leave-at']
