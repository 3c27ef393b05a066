# `make deploy` writes this file from charts/moorage. Edit the chart.
# All that the adapter may do. The other services only ask whose a token is.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorage-adapter
  namespace: moorage-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorage-service
  namespace: moorage-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorage-adapter
rules:
  # To see a kind being installed.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [watch]
  # What bears on where a pod may run.
  - apiGroups: [""]
    resources: [nodes, namespaces, limitranges, resourcequotas]
    verbs: [list, watch]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list, watch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses, podgroups]
    verbs: [list, watch]
  - apiGroups: [scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceslices, resourceclaims, resourceclaimtemplates]
    verbs: [list, watch]
  # To keep held nodes from being scaled down. A policy refuses it any other change.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]

  # Workloads. A patch suspends or resumes, or edits a template for an autoscaler.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, patch]
  # To clear the start time of a suspended Job, so that its template can be edited.
  - apiGroups: [batch]
    resources: [jobs/status]
    verbs: [patch]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [list, watch, patch]
  - apiGroups: [ray.io]
    resources: [rayclusters, rayjobs, rayservices]
    verbs: [list, watch, patch]
  - apiGroups: [kubeflow.org]
    resources: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs]
    verbs: [list, watch, patch]
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs]
    verbs: [list, watch, patch]
  - apiGroups: [workload.codeflare.dev]
    resources: [appwrappers]
    verbs: [list, watch, patch]
  - apiGroups: [sparkoperator.k8s.io]
    resources: [sparkapplications]
    verbs: [list, watch, patch]
  - apiGroups: [apps]
    resources: [deployments, statefulsets]
    verbs: [list, watch]
  - apiGroups: [leaderworkerset.x-k8s.io]
    resources: [leaderworkersets]
    verbs: [list, watch]
  # They mirror Moorage's decisions.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads/status]
    verbs: [patch]

  # Pods. They are deleted only once a disruption budget has delayed a stop for as long as it may, or to shorten a grace.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods/binding, pods/eviction]
    verbs: [create]
  # Others' warnings say why pods are not created or do not start.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list, watch]

  # Volumes. A patch chooses a node or a volume for a claim that waits for its first consumer.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch, patch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csidrivers, csinodes, csistoragecapacities]
    verbs: [list, watch]

  # Queue objects.
  - apiGroups: [kueue.x-k8s.io]
    resources:
      - admissionchecks
      - clusterqueues
      - cohorts
      - localqueues
      - provisioningrequestconfigs
      - resourceflavors
      - topologies
      - workloadpriorityclasses
    verbs: [list, watch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [admissionchecks/status, clusterqueues/status, localqueues/status]
    verbs: [patch]
  - apiGroups: [moorage.dev]
    resources: [integrations, queues, routes, settings]
    verbs: [list, watch]
  - apiGroups: [moorage.dev]
    resources: [queues/status]
    verbs: [patch]

  # To tell whether Kueue is active.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    verbs: [list]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [c1f6bfd2.kueue.x-k8s.io]
    verbs: [get]

  # On-demand capacity.
  - apiGroups: [autoscaling.x-k8s.io]
    resources: [provisioningrequests]
    verbs: [create, list, watch, delete]
  - apiGroups: [""]
    resources: [podtemplates]
    verbs: [create, list, watch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorage-token-review
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: moorage-adapter
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: moorage-adapter}
subjects:
  - {kind: ServiceAccount, name: moorage-adapter, namespace: moorage-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: moorage-token-review
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: moorage-token-review}
subjects:
  - {kind: ServiceAccount, name: moorage-adapter, namespace: moorage-system}
  - {kind: ServiceAccount, name: moorage-service, namespace: moorage-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: moorage-adapter
  namespace: moorage-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [moorage-adapter]
    verbs: [get, update]
  # RBAC cannot limit a create to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: moorage-adapter
  namespace: moorage-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: moorage-adapter}
subjects:
  - {kind: ServiceAccount, name: moorage-adapter, namespace: moorage-system}
