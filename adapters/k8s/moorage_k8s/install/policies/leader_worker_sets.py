"""The policies that make each group of a queued LeaderWorkerSet a gang."""

from moorage.model.accelerators import Accelerators
from moorage_k8s.core import label_names
from moorage_k8s.core.model.job_objects import LEADER_WORKER_SET
from moorage_k8s.install.policies.policy import CREATE, NO_QUEUE_LABEL, UPDATE, Policy, rule
from moorage_k8s.kinds import INTEGRATIONS, cel
from moorage_k8s.kinds.cel import ANNOTATIONS, LABELS

_GROUP = "object.spec.leaderWorkerTemplate"
_LEADER, _WORKER = f"{_GROUP}.leaderTemplate", f"{_GROUP}.workerTemplate"
_IS_UPDATE = f"request.operation == '{UPDATE}'"
_COMPLETE = "object.?spec.?leaderWorkerTemplate.?workerTemplate.hasValue()"
_QUEUED = cel.queued("object", _WORKER, f"{_GROUP}.?leaderTemplate")


def _marked(template: str) -> str:
    value = f"'{label_names.OF_A_LEADER_WORKER_SET}'"
    return cel.joined(
        cel.opened(template, ANNOTATIONS), cel.put(template, ANNOTATIONS, label_names.GANG_OF_PARENT, value)
    )


def _manage(*also: str, keep_submitter: str = "") -> str:
    return cel.joined(
        cel.opened("object", LABELS, ANNOTATIONS),
        *also,
        cel.stamp("object", keep=keep_submitter),
        _marked(_WORKER),
        cel.when(f"has({_LEADER})", _marked(_LEADER)),
    )


def policies(local_queue_version: str, accelerators: Accelerators) -> list[Policy]:
    """Marking a template rolls the groups, so an older set waits for an edit that rolls them anyway."""
    integration = INTEGRATIONS[LEADER_WORKER_SET]
    group, plural = integration.resource.group, integration.resource.plural
    runs_here = f"{_COMPLETE} && !{cel.controlled_by(*integration.creators())}"
    is_a_gang = cel.in_a_gang_of_its_parent(_WORKER)
    was_a_gang = f"{_IS_UPDATE} && {cel.in_a_gang_of_its_parent(cel.old(_WORKER))}"
    rolls = f"(!({_IS_UPDATE}) || {_GROUP} != {cel.old(_GROUP)} || !{cel.of_old_object(_QUEUED)})"
    templates = cel.joined(*(cel.values_at("object", tuple(each.split(".")[1:])) for each in (_LEADER, _WORKER)))
    return [
        Policy(
            name=f"default-queue-{plural}",
            rules=[rule(group, [plural], CREATE)],
            selectors=[NO_QUEUE_LABEL],
            spares_kube_system=True,
            default_queue=local_queue_version,
            condition=f"{runs_here} && !{_QUEUED} && "
            f"{templates}.exists(pod, has(pod.spec) && {cel.asks_for_accelerators('pod', accelerators)})",
            mutation=_manage(cel.TAKE_DEFAULT_QUEUE),
        ),
        Policy(
            name=plural,
            rules=[rule(group, [plural], CREATE, UPDATE)],
            spares_kube_system=True,
            condition=f"{runs_here} && {cel.either([f'{_QUEUED} && {rolls}', was_a_gang, is_a_gang])}",
            mutation=_manage(keep_submitter=was_a_gang),
        ),
    ]
