# Two Jobs of two nodes, each in a block that no other exclusive Job shares.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: slices
  labels:
    kueue.x-k8s.io/queue-name: team
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gce-topology-block
spec:
  replicatedJobs:
    - name: slice
      replicas: 2
      template:
        spec:
          parallelism: 2
          completions: 2
          template:
            spec:
              restartPolicy: Never
              containers:
                - name: main
                  image: example.com/trainer:1
                  resources:
                    limits: {nvidia.com/gpu: 8}
