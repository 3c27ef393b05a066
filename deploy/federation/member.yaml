# For each member of a hub: the account that keeps the copies of the hub's Jobs. Apply namespace.yaml first.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorage-copies
  namespace: moorage-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorage-copies
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: moorage-copies
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: moorage-copies}
subjects:
  - {kind: ServiceAccount, name: moorage-copies, namespace: moorage-system}
