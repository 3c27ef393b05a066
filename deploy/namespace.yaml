# `make deploy` writes this file from charts/moorage. Edit the chart.
apiVersion: v1
kind: Namespace
metadata:
  name: moorage-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
# Only Moorage's own pods may reach the ports for peers and the trial database. The others need a token, or are the webhook's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: moorage
  namespace: moorage-system
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: moorage
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: moorage
    - ports:
        - port: http
        - {port: 7400, endPort: 7402}
        - port: 9443
