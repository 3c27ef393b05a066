apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-admission
spec:
  # One leads, and the other passes its calls on.
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/component: admission
  template:
    metadata:
      labels:
        app.kubernetes.io/component: admission
    spec:
      serviceAccountName: moorage-service
      containers:
        - name: moorage
          args:
            - serve
            - admission
            - --listen=0.0.0.0:7400
            - --placement=moorage-placement:7411
            - --ledger=moorage-ledger:7412
            - --http=0.0.0.0:7480
            - --tls=/etc/moorage/tls
            - --access=/etc/moorage/access/access.csv
            - --token-review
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
    - {name: peers, port: 7410}
