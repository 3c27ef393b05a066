# Only Moorage's own pods may reach the ports for peers and the trial database. The others need a token, or are the webhook's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: moorage
  namespace: {{ .Release.Namespace }}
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
