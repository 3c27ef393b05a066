apiVersion: v1
kind: Namespace
metadata:
  name: moorage-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
# The gRPC ports have no authentication, so only Moorage's own pods may reach them. Anyone may read the metrics.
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
