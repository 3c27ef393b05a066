apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-console
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/component: console
  template:
    metadata:
      labels:
        app.kubernetes.io/component: console
    spec:
      serviceAccountName: moorage-service
      containers:
        - name: moorage
          args:
            - serve
            - console
            # The ports for clients, as it calls with each visitor's token.
            - --admission=moorage-admission:7400
            - --ledger=moorage-ledger:7402
            - --http=0.0.0.0:7480
            - --tls=/etc/moorage/tls
            - --access=/etc/moorage/access/access.csv
            - --token-review
          resources:
            requests: {cpu: 100m, memory: 128Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: moorage-console
spec:
  selector:
    app.kubernetes.io/component: console
  ports:
    - {name: http, port: 7480}
