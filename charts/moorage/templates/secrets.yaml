{{- /* A pod makes the Secrets, so that no key or token is in Helm's records, and they outlast `helm uninstall`. */}}
{{- $args := list "access" "secrets" }}
{{- if not .Values.tls.existingSecret }}{{ $args = append $args "--tls" }}{{ end }}
{{- range .Values.tls.hosts }}{{ $args = append $args (printf "--host=%s" .) }}{{ end }}
{{- $renewal := $args }}
{{- if not .Values.access.existingSecret }}{{ $args = append $args "--admin" }}{{ end }}
{{- if include "moorage.hasTrialDatabase" . }}{{ $args = append $args "--postgres" }}{{ end }}

{{- define "moorage.secretsAccount" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- .metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- .metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: {{ toJson .secrets }}
    verbs: [get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- .metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .name }}, namespace: {{ .root.Release.Namespace }}}
{{- end }}

{{- $metadata := include "moorage.metadata" (list . "moorage-secrets" "secrets") }}
{{- $hook := "helm.sh/hook: 'pre-install,pre-upgrade', helm.sh/hook-delete-policy: 'before-hook-creation,hook-succeeded'" }}
{{- $secrets := list "moorage-ca" "moorage-tls" "moorage-access" "moorage-admin" "moorage-postgres" }}
{{ include "moorage.secretsAccount" (dict "root" . "name" "moorage-secrets" "secrets" $secrets "metadata" (printf "%s\nannotations: {%s, helm.sh/hook-weight: '-1'}" $metadata $hook)) }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- $metadata | nindent 2 }}
  annotations: { {{- $hook }}, helm.sh/hook-output-log-policy: hook-failed}
spec:
  {{- include "moorage.commandPod" (list . "moorage-secrets" $args) | nindent 2 }}
{{- if not .Values.tls.existingSecret }}
---
{{- $metadata = include "moorage.metadata" (list . "moorage-renewal" "renewal") }}
{{ include "moorage.secretsAccount" (dict "root" . "name" "moorage-renewal" "secrets" (list "moorage-ca" "moorage-tls") "metadata" $metadata) }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- $metadata | nindent 2 }}
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Replace
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      template:
        spec:
          {{- include "moorage.commandPod" (list . "moorage-renewal" $renewal) | nindent 10 }}
{{- end }}
