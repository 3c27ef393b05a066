apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-placement
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/component: placement
  template:
    metadata:
      labels:
        app.kubernetes.io/component: placement
    spec:
      serviceAccountName: moorage-service
      containers:
        - name: moorage
          args:
            - serve
            - placement
            - --listen=0.0.0.0:7401
            - --http=0.0.0.0:7480
            - --tls=/etc/moorage/tls
            - --access=/etc/moorage/access/access.csv
            - --token-review
          resources:
            requests: {cpu: 1, memory: 512Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: moorage-placement
spec:
  selector:
    app.kubernetes.io/component: placement
  ports:
    - {name: grpc, port: 7401}
    - {name: peers, port: 7411}
