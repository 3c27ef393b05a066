# Four nodes, which start together.
apiVersion: kubeflow.org/v1
kind: JAXJob
metadata:
  name: jax
  labels:
    kueue.x-k8s.io/queue-name: team
spec:
  runPolicy:
    cleanPodPolicy: Running
  jaxReplicaSpecs:
    Worker:
      replicas: 4
      restartPolicy: OnFailure
      template:
        metadata:
          annotations:
            kueue.x-k8s.io/podset-preferred-topology: cloud.google.com/gce-topology-block
        spec:
          containers:
            - name: jax
              image: example.com/trainer:1
              resources:
                limits: {nvidia.com/gpu: 8}
