# The launcher is made once the workers are ready. Its place is held from the start.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: mpi
  labels:
    kueue.x-k8s.io/queue-name: team
spec:
  slotsPerWorker: 8
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    cleanPodPolicy: Running
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - name: launcher
              image: example.com/trainer:1
              command: [mpirun, python, train.py]
              resources:
                requests: {cpu: "1", memory: 2Gi}
    Worker:
      replicas: 4
      template:
        metadata:
          annotations:
            kueue.x-k8s.io/podset-preferred-topology: cloud.google.com/gce-topology-block
        spec:
          containers:
            - name: worker
              image: example.com/trainer:1
              resources:
                limits: {nvidia.com/gpu: 8}
