"""The kinds of workload that the adapter runs, one module each, and the readers that they share."""

from moorage_k8s.integrations.integration import KINDS as KINDS
from moorage_k8s.integrations.job import JOB
from moorage_k8s.integrations.jobset import JobSetKind
from moorage_k8s.integrations.replicas import DeploymentKind, StatefulSetKind

# Job stays first: most pods are a Job's, and `install` applies its policies last and then probes them.
KINDS.update((each.resource.kind, each) for each in (JOB, JobSetKind(), DeploymentKind(), StatefulSetKind()))
