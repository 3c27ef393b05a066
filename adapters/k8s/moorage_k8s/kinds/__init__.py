"""The kinds of workload that the adapter runs, one module each, and the readers that they share."""

from moorage_k8s.kinds.integration import INTEGRATIONS as INTEGRATIONS
from moorage_k8s.kinds.job import JOB
from moorage_k8s.kinds.jobset import JobSetIntegration
from moorage_k8s.kinds.replicas import DeploymentIntegration, StatefulSetIntegration

# Job stays first: most pods are a Job's, and `install` applies its policies last and then probes them.
for each in (JOB, JobSetIntegration(), DeploymentIntegration(), StatefulSetIntegration()):
    INTEGRATIONS[each.resource.kind] = each
