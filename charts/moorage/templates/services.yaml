{{- $values := .Values }}
{{- if and $values.database.url $values.database.existingSecret }}
{{- fail "database.url cannot go with database.existingSecret. Keep one." }}
{{- end }}
{{- if and $values.shadow $values.prometheusUrl }}
{{- fail "prometheusUrl cannot go with shadow, in which nothing is measured. Keep one." }}
{{- end }}
{{- if and $values.tls.hosts $values.tls.existingSecret }}
{{- fail "tls.hosts cannot go with tls.existingSecret. Put the names in your own certificate." }}
{{- end }}

{{- $args := list "k8s" "--admission=moorage-admission:7410" }}
{{- with $values.prometheusUrl }}{{ $args = append $args (printf "--prometheus=%s" .) }}{{ end }}
{{- if $values.shadow }}{{ $args = append $args "--shadow" }}{{ end }}
{{- /* In shadow mode no Lease says which adapter leads. */}}
{{- $replicas := ternary 1 $values.replicas $values.shadow }}
{{ include "moorage.service" (dict "root" . "name" "adapter" "account" "moorage-adapter" "args" $args "replicas" $replicas) }}
---
{{- $args = list "admission" "--listen=0.0.0.0:7400" "--placement=moorage-placement:7411" "--ledger=moorage-ledger:7412" }}
{{- $ports := list (dict "name" "grpc" "port" 7400) (dict "name" "peers" "port" 7410) }}
{{ include "moorage.service" (dict "root" . "name" "admission" "args" $args "ports" $ports) }}
---
{{- /* It calls the ports for clients, with each visitor's token. */}}
{{- $args = list "console" "--admission=moorage-admission:7400" "--ledger=moorage-ledger:7402" }}
{{ include "moorage.service" (dict "root" . "name" "console" "args" $args "ports" (list (dict "name" "http" "port" 7480))) }}
---
{{- $ports = list (dict "name" "grpc" "port" 7402) (dict "name" "peers" "port" 7412) }}
{{- $ca := ternary "moorage-postgres" $values.database.caSecret (eq (include "moorage.hasTrialDatabase" .) "true") }}
{{ include "moorage.service" (dict "root" . "name" "ledger" "args" (list "ledger" "--listen=0.0.0.0:7402") "ports" $ports "databaseCa" $ca) }}
---
{{- $ports = list (dict "name" "grpc" "port" 7401) (dict "name" "peers" "port" 7411) }}
{{ include "moorage.service" (dict "root" . "name" "placement" "args" (list "placement" "--listen=0.0.0.0:7401") "ports" $ports) }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: moorage
value: 1000000000
# Or a rollout on a full cluster would evict training pods.
preemptionPolicy: Never
description: For Moorage's own services, without which nothing else that is queued can start.
