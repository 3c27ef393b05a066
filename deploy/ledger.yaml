apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-ledger
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/component: ledger
  template:
    metadata:
      labels:
        app.kubernetes.io/component: ledger
    spec:
      serviceAccountName: moorage-service
      containers:
        - name: moorage
          args:
            - serve
            - ledger
            - --listen=0.0.0.0:7402
            - --http=0.0.0.0:7480
            - --tls=/etc/moorage/tls
            - --access=/etc/moorage/access/access.csv
            - --token-review
          env:
            - name: MOORAGE_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: moorage-database, key: url}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: moorage-ledger
spec:
  selector:
    app.kubernetes.io/component: ledger
  ports:
    - {name: grpc, port: 7402}
    - {name: peers, port: 7412}
