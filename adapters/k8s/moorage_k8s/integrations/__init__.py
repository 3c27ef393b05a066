"""The kinds of workload that the adapter runs, one module each."""

from moorage_k8s.integrations.integration import Kind
from moorage_k8s.integrations.job import JobKind
from moorage_k8s.integrations.jobset import JobSetKind
from moorage_k8s.integrations.replicas import DeploymentKind, StatefulSetKind

KINDS: dict[str, Kind] = {
    kind.resource.kind: kind for kind in (JobKind(), JobSetKind(), DeploymentKind(), StatefulSetKind())
}
