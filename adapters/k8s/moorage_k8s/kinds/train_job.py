"""TrainJobs. Their pods are read from the JobSet that they create, and they are marked through a patch."""

from moorage.manifests.kinds import train_job
from moorage.manifests.kinds.declaration import Declaration
from moorage.manifests.parsing.fields import Field, Reading
from moorage.model.workload import WorkloadSpec
from moorage_k8s.client.metadata import Json, full_name
from moorage_k8s.kinds.declared import DeclaredIntegration

_NO_JOBSET = "is not ready: its controller has yet to make the JobSet. If this lasts, see that the runtime exists."


class TrainJobIntegration(DeclaredIntegration):
    def __init__(self, declaration: Declaration) -> None:
        super().__init__(declaration)
        self.companion, self.companion_key = "JobSet", train_job.JOBSET

    def is_companion(self, item: Json, made: Json) -> bool:
        return full_name(made) == full_name(item)

    def workload(self, root: Field) -> Reading[WorkloadSpec]:
        if not root[self.companion_key].given:
            raise root["spec"]["runtimeRef"].warning(_NO_JOBSET)
        return super().workload(root)

    def unmark(self, item: Json) -> None:
        train_job.remove_patch(item)

    def steps_between(self, before: Json, after: Json) -> list[Json]:
        return train_job.steps_between(before, after)
