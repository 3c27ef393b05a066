{{- $monitoring := .Values.monitoring }}
{{- define "moorage.monitoringMetadata" }}
{{- include "moorage.metadata" (list . "moorage" "monitoring") }}
{{- with .Values.monitoring.labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
{{- if $monitoring.podMonitor }}
{{- if .Values.access.existingSecret }}
{{- fail "monitoring.podMonitor cannot go with access.existingSecret, which has no token for it. Write your own PodMonitor." }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "moorage.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: moorage
  podMetricsEndpoints:
    - port: http
      scheme: https
      authorization:
        credentials: {name: moorage-admin, key: metrics-token}
      tlsConfig:
        ca: {secret: {name: {{ include "moorage.tlsSecret" . }}, key: ca.crt}}
        # Pods are called by their IP addresses, which the certificate does not have.
        serverName: moorage-admission
      relabelings:
        - {targetLabel: job, replacement: moorage}
        - {sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], targetLabel: component}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "moorage.monitoringMetadata" . | nindent 2 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "moorage.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  moorage.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
