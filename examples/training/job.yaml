# Gives each rank a name in DNS, such as train-0.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
# Every node must be able to mount it. Name a storage class if the default one cannot do that.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  labels:
    kueue.x-k8s.io/queue-name: training
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # For failures of the program itself, such as a GPU error. An eviction spends none of these.
  backoffLimit: 3
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # The time from SIGTERM to SIGKILL: enough to finish a step and save it.
      terminationGracePeriodSeconds: 30
      containers:
        - name: main
          image: python:3.11-slim
          command: [python, /program/train.py]
          env:
            - {name: RANKS, value: "4"}
            - {name: LEADER_HOST, value: train-0.train}
            - {name: LEADER_PORT, value: "29500"}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: STEPS, value: "500"}
            - {name: STEP_SECONDS, value: "0.05"}
            - {name: RUN_FOLDER, value: /checkpoints/train}
            - {name: NOTICE_FILE, value: /notice/leave-at}
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - {name: program, mountPath: /program}
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: notice, mountPath: /notice}
      volumes:
        - name: program
          configMap:
            name: train
        - name: checkpoints
          persistentVolumeClaim:
            claimName: checkpoints
        - name: notice
          downwardAPI:
            items:
              - path: leave-at
                fieldRef:
                  fieldPath: metadata.annotations['moorage.dev/leave-at']
