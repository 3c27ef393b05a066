{{- if include "moorage.needsWebhook" . }}
{{- $ports := list (dict "name" "https" "port" 443 "targetPort" 9443) }}
{{ include "moorage.service" (dict "root" . "name" "webhook" "account" "moorage-webhook" "args" (list "webhook" "--listen=0.0.0.0:9443") "ports" $ports) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorage-webhook
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorage-webhook
rules:
  # To tell the adapter and controllers from users, and to guard its metrics.
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # To have the API server trust a new authority.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [moorage]
    verbs: [get, update]
  # To find a namespace's default queue.
  - apiGroups: [kueue.x-k8s.io]
    resources: [localqueues]
    verbs: [list]
  # To know the kinds that admins have declared.
  - apiGroups: [moorage.dev]
    resources: [integrations]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: moorage-webhook
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: moorage-webhook}
subjects:
  - {kind: ServiceAccount, name: moorage-webhook, namespace: {{ .Release.Namespace }}}
{{- end }}
