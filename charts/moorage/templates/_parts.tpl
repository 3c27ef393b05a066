{{/* Names do not depend on the release, as a cluster has one Moorage. */}}

{{- define "moorage.labels" -}}
app.kubernetes.io/name: moorage
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes the root, a name and a component. */}}
{{- define "moorage.metadata" -}}
name: {{ index . 1 }}
namespace: {{ (index . 0).Release.Namespace }}
labels:
  {{- include "moorage.labels" (index . 2) | nindent 2 }}
{{- end }}

{{- define "moorage.tlsSecret" }}{{ .Values.tls.existingSecret | default "moorage-tls" }}{{ end }}
{{- define "moorage.accessSecret" }}{{ .Values.access.existingSecret | default "moorage-access" }}{{ end }}
{{- define "moorage.hasTrialDatabase" }}{{ if not (or .Values.database.url .Values.database.existingSecret) }}true{{ end }}{{ end }}

{{- define "moorage.needsWebhook" }}
{{- $needed := "true" }}
{{- range list "v1" "v1beta1" "v1alpha1" }}
{{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" .) }}
{{- $needed = "" }}
{{- end }}
{{- end }}
{{- /* It must answer until the install hook has replaced its registration, so it goes at the upgrade after that. */}}
{{- if lookup "admissionregistration.k8s.io/v1" "MutatingWebhookConfiguration" "" "moorage" }}{{ $needed = "true" }}{{ end }}
{{- $needed }}
{{- end }}

{{/* What every pod's spec has. Takes the root and a user id. */}}
{{- define "moorage.pod" -}}
{{- $values := (index . 0).Values -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ index . 1 }}
  runAsGroup: {{ index . 1 }}
  fsGroup: {{ index . 1 }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" }}
{{- with index $values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* What every container has but its image. Takes the root and a key of `resources`. */}}
{{- define "moorage.container" -}}
resources: {{ index (index . 0).Values.resources (index . 1) | toJson }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "moorage.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The spec of a pod that runs one command. Takes the root, an account and the command's arguments. */}}
{{- define "moorage.commandPod" -}}
{{- $root := index . 0 -}}
restartPolicy: Never
activeDeadlineSeconds: 900
serviceAccountName: {{ index . 1 }}
{{ include "moorage.pod" (list $root 10001) }}
containers:
  - name: moorage
    args: {{ index . 2 | toJson }}
    {{- include "moorage.image" $root | nindent 4 }}
    {{- include "moorage.container" (list $root "hooks") | nindent 4 }}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
volumes:
  - {name: tmp, emptyDir: {}}
{{- end }}

{{/* A service's Deployment and disruption budget. Takes root, name, args, and perhaps account and ports. */}}
{{- define "moorage.service" -}}
{{- $root := .root }}{{ $values := .root.Values }}{{ $name := printf "moorage-%s" .name -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "moorage.metadata" (list $root $name .name) | nindent 2 }}
spec:
  replicas: {{ .replicas | default $values.replicas }}
  strategy:
    {{- /* With a standby, a rollout needs no room for another pod. */}}
    rollingUpdate: {{ ternary "{maxSurge: 0, maxUnavailable: 1}" "{maxUnavailable: 0}" (gt (int (.replicas | default $values.replicas)) 1) }}
  selector:
    matchLabels:
      {{- include "moorage.labels" .name | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "moorage.labels" .name | nindent 8 }}
      {{- if and (eq .name "ledger") $values.database.url }}
      annotations:
        # A new URL restarts the ledger.
        checksum/database: {{ sha256sum $values.database.url }}
      {{- end }}
    spec:
      serviceAccountName: {{ .account | default "moorage-service" }}
      priorityClassName: moorage
      {{- include "moorage.pod" (list $root 10001) | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "moorage.labels" .name | nindent 14 }}
      containers:
        - name: moorage
          {{- include "moorage.image" $root | nindent 10 }}
          args:
            - serve
            {{- range .args }}
            - {{ quote . }}
            {{- end }}
            - --http=0.0.0.0:7480
            - --tls=/etc/moorage/tls
            - --access=/etc/moorage/access/access.csv
            - --token-review
          {{- if eq .name "ledger" }}
          env:
            - name: MOORAGE_DATABASE_URL
              valueFrom:
                secretKeyRef:
                  name: {{ if include "moorage.hasTrialDatabase" $root }}moorage-postgres{{ else }}{{ $values.database.existingSecret | default "moorage-database" }}{{ end }}
                  key: url
          {{- end }}
          ports:
            - {name: http, containerPort: 7480}
          {{- include "moorage.container" (list $root .name) | nindent 10 }}
          startupProbe:
            httpGet: {path: /livez, port: http, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /livez, port: http, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- if eq .name "webhook" }}
          lifecycle:
            # It answers until the API server has seen that it is leaving.
            preStop: {sleep: {seconds: 5}}
          {{- end }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /etc/moorage/tls, readOnly: true}
            - {name: access, mountPath: /etc/moorage/access, readOnly: true}
            {{- if .databaseCa }}
            - {name: database, mountPath: /etc/moorage/database, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        # The mode is 0440.
        - {name: tls, secret: {secretName: {{ include "moorage.tlsSecret" $root }}, defaultMode: 288}}
        - {name: access, secret: {secretName: {{ include "moorage.accessSecret" $root }}, defaultMode: 288}}
        {{- with .databaseCa }}
        - {name: database, secret: {secretName: {{ . }}, items: [{key: ca.crt, path: ca.crt}]}}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "moorage.metadata" (list $root $name .name) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "moorage.labels" .name | nindent 6 }}
{{- with .ports }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "moorage.metadata" (list $root $name $.name) | nindent 2 }}
spec:
  selector:
    {{- include "moorage.labels" $.name | nindent 4 }}
  ports:
    {{- range . }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}

{{/* The rules for the built-in kinds that can be suspended, given their verbs. */}}
{{- define "moorage.declaredKinds" -}}
- apiGroups: [ray.io]
  resources: [rayclusters, rayjobs, rayservices]
  verbs: {{ . }}
- apiGroups: [kubeflow.org]
  resources: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs]
  verbs: {{ . }}
- apiGroups: [trainer.kubeflow.org]
  resources: [trainjobs]
  verbs: {{ . }}
- apiGroups: [workload.codeflare.dev]
  resources: [appwrappers]
  verbs: {{ . }}
- apiGroups: [sparkoperator.k8s.io]
  resources: [sparkapplications]
  verbs: {{ . }}
{{- end }}
