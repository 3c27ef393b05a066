apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-adapter
spec:
  # The one that holds the Lease acts.
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/component: adapter
  template:
    metadata:
      labels:
        app.kubernetes.io/component: adapter
    spec:
      serviceAccountName: moorage-adapter
      containers:
        - name: moorage
          args:
            - serve
            - k8s
            - --admission=moorage-admission:7410
            - --http=0.0.0.0:7480
            - --tls=/etc/moorage/tls
            - --access=/etc/moorage/access/access.csv
            - --token-review
          resources:
            requests: {cpu: 500m, memory: 512Mi}
