# The Job exists only while the AppWrapper is admitted.
apiVersion: workload.codeflare.dev/v1beta2
kind: AppWrapper
metadata:
  name: wrapped
  labels:
    kueue.x-k8s.io/queue-name: team
spec:
  components:
    - template:
        apiVersion: batch/v1
        kind: Job
        metadata:
          name: wrapped
        spec:
          parallelism: 4
          completions: 4
          completionMode: Indexed
          template:
            metadata:
              annotations:
                kueue.x-k8s.io/podset-preferred-topology: cloud.google.com/gce-topology-block
            spec:
              restartPolicy: Never
              containers:
                - name: main
                  image: example.com/trainer:1
                  resources:
                    limits: {nvidia.com/gpu: 8}
