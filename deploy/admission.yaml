apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-admission
spec:
  # Admission has no standby yet, and a second one would take the ledger from the first.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/component: admission
  template:
    metadata:
      labels:
        app.kubernetes.io/component: admission
    spec:
      automountServiceAccountToken: false
      containers:
        - name: moorage
          args:
            - serve
            - admission
            - --listen=0.0.0.0:7400
            - --placement=moorage-placement:7401
            - --ledger=moorage-ledger:7402
            - --http=0.0.0.0:7480
            - --insecure
          resources:
            requests: {cpu: 1, memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: moorage-admission
spec:
  selector:
    app.kubernetes.io/component: admission
  ports:
    - {name: grpc, port: 7400}
