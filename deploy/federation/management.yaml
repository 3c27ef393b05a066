# For a hub's management cluster: all that `moorage serve k8s --member-kubeconfig` may do there. Apply namespace.yaml first.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorage-hub
  namespace: moorage-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorage-hub
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, patch]
  - apiGroups: [batch]
    resources: [jobs/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: moorage-hub
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: moorage-hub}
subjects:
  - {kind: ServiceAccount, name: moorage-hub, namespace: moorage-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: moorage-hub
  namespace: moorage-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [moorage-hub]
    verbs: [get, update]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: moorage-hub
  namespace: moorage-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: moorage-hub}
subjects:
  - {kind: ServiceAccount, name: moorage-hub, namespace: moorage-system}
