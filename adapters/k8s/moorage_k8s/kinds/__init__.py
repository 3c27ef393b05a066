"""The kinds of workload that the adapter runs, one module each."""

from moorage_k8s.kinds.job import JobKind
from moorage_k8s.kinds.jobset import JobSetKind
from moorage_k8s.kinds.kind import Kind
from moorage_k8s.kinds.replicas import DeploymentKind, StatefulSetKind

KINDS: dict[str, Kind] = {
    kind.resource.kind: kind for kind in (JobKind(), JobSetKind(), DeploymentKind(), StatefulSetKind())
}
