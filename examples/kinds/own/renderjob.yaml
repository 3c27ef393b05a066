# An object of the kind that integration.yaml declares.
apiVersion: example.com/v1
kind: RenderJob
metadata:
  name: film
  labels:
    kueue.x-k8s.io/queue-name: team
spec:
  workers:
    replicas: 4
    template:
      metadata:
        annotations:
          kueue.x-k8s.io/podset-preferred-topology: cloud.google.com/gce-topology-block
      spec:
        containers:
          - name: main
            image: example.com/renderer:1
            resources:
              limits: {nvidia.com/gpu: 8}
