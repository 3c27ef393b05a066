"""The kinds of workload that the adapter runs, and the readers that they share."""

from moorage.manifests.kinds.registry import Declarations, built_in
from moorage_k8s.kinds.declared import DeclaredIntegration, declared
from moorage_k8s.kinds.integration import INTEGRATIONS as INTEGRATIONS
from moorage_k8s.kinds.job import JOB
from moorage_k8s.kinds.jobset import JobSetIntegration
from moorage_k8s.kinds.leader_worker_set import LeaderWorkerSetIntegration
from moorage_k8s.kinds.replicas import DeploymentIntegration, StatefulSetIntegration
from moorage_k8s.kinds.train_job import TrainJobIntegration


def use_declarations(declarations: Declarations) -> None:
    """Makes these the declared kinds. They include the built-in ones."""
    for name in declared().keys() - declarations.keys():
        del INTEGRATIONS[name]
    for name, declaration in declarations.items():
        INTEGRATIONS[name] = (TrainJobIntegration if name == "TrainJob" else DeclaredIntegration)(declaration)


# Job stays first: most pods are a Job's, and `install` applies its policies last and then probes them.
for each in (JOB, JobSetIntegration(), DeploymentIntegration(), StatefulSetIntegration(), LeaderWorkerSetIntegration()):
    INTEGRATIONS[each.resource.kind] = each
use_declarations(built_in())
