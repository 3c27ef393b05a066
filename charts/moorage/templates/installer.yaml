{{- /* Runs `moorage install` and `moorage uninstall`. The account and its rights exist only while they run. */}}
{{- $installing := "post-install,post-upgrade,post-rollback" }}
{{- $events := printf "helm.sh/hook: '%s'" (ternary "pre-delete" (printf "%s,pre-delete" $installing) .Values.shadow) }}
{{- $annotations := printf "{%s, helm.sh/hook-weight: '-1', helm.sh/hook-delete-policy: 'before-hook-creation,hook-succeeded,hook-failed'}" $events }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorage-installer
  namespace: {{ .Release.Namespace }}
  annotations: {{ $annotations }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorage-installer
  annotations: {{ $annotations }}
rules:
  # What Moorage adds to a cluster, and what it puts back of Kueue.
  - apiGroups: [admissionregistration.k8s.io, flowcontrol.apiserver.k8s.io, kueue.x-k8s.io, moorage.dev]
    resources: ["*"]
    verbs: [get, list, create, update, patch, delete]
  - apiGroups: [apiextensions.k8s.io, apiregistration.k8s.io]
    resources: [customresourcedefinitions, apiservices]
    verbs: [get, list, create, update, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, create, update, delete]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [moorage-takeover]
    verbs: [get, delete]
  - apiGroups: [""]
    resources: [namespaces, nodes]
    verbs: [get, list, update]
  - apiGroups: [resource.k8s.io, scheduling.k8s.io, scheduling.x-k8s.io]
    resources: [deviceclasses, priorityclasses, podgroups]
    verbs: [list]
  # Dry runs that show the policies in force, and handing work back. The policies trust only those who may bind.
  - apiGroups: ["", apps, batch, jobset.x-k8s.io]
    resources: [pods, pods/binding, deployments, statefulsets, jobs, jobs/status, cronjobs, jobsets]
    verbs: [get, list, create, update]
  {{- include "moorage.declaredKinds" "[get, list, update]" | nindent 2 }}
  - apiGroups: [leaderworkerset.x-k8s.io]
    resources: [leaderworkersets]
    verbs: [get, list, update]
  - apiGroups: ["", autoscaling.x-k8s.io]
    resources: [pods, podtemplates, provisioningrequests]
    verbs: [get, list, update, delete]
  # For the authority of the webhook's certificate.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "moorage.tlsSecret" . }}]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: moorage-installer
  annotations: {{ $annotations }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: moorage-installer}
subjects:
  - {kind: ServiceAccount, name: moorage-installer, namespace: {{ .Release.Namespace }}}
{{- $install := ternary (list "install" "--refuse-unqueued") (list "install") .Values.refuseUnqueued }}
{{- $uninstall := concat (list "uninstall" "--if-installed") (ternary (list "--keep-suspended") list .Values.keepSuspended) }}
{{- /* A release in shadow mode installs nothing, but a takeover may have since. */}}
{{- $hooks := dict "pre-delete" $uninstall }}
{{- if not .Values.shadow }}{{ $_ := set $hooks $installing $install }}{{ end }}
{{- range $when, $args := $hooks }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "moorage.metadata" (list $ (printf "moorage-%s" (first $args)) "installer") | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $when }}
    # It stays, since its log says what it did.
    helm.sh/hook-delete-policy: before-hook-creation
    helm.sh/hook-output-log-policy: hook-failed
spec:
  {{- include "moorage.commandPod" (list $ "moorage-installer" $args) | nindent 2 }}
{{- end }}
