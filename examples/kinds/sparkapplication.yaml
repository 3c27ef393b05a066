# The driver makes the executors. Their places are held from the start.
apiVersion: sparkoperator.k8s.io/v1beta2
kind: SparkApplication
metadata:
  name: spark
  labels:
    kueue.x-k8s.io/queue-name: team
spec:
  type: Python
  mode: cluster
  sparkVersion: 4.0.0
  image: spark:4.0.0
  mainApplicationFile: local:///opt/etl.py
  driver:
    cores: 1
    memory: 2g
  executor:
    instances: 4
    cores: 8
    memory: 32g
    gpu: {name: nvidia.com/gpu, quantity: 8}
