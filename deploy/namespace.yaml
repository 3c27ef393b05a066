apiVersion: v1
kind: Namespace
metadata:
  name: moorage-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
# Only Moorage's own pods may reach the ports for peers. The others need a token.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: moorage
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
