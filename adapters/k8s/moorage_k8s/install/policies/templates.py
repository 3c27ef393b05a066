"""The policies that hand an object's queue and submitter down to the template of what it makes."""

from moorage.manifests import keys
from moorage.model.accelerators import Accelerators
from moorage_k8s.core.model.job_objects import LEADER_WORKER_SET
from moorage_k8s.install.policies.policy import CREATE, UPDATE, Policy, rule
from moorage_k8s.kinds import cel
from moorage_k8s.kinds.cel import ANNOTATIONS, LABELS
from moorage_k8s.kinds.integration import evictable

_UPDATE = f"(request.operation == '{UPDATE}')"
_POD = "object.spec.template"
_LABELS = cel.all_of("object", LABELS)
_LAST_APPLIED = cel.optional("object", ANNOTATIONS, "kubectl.kubernetes.io/last-applied-configuration")


def _handed_down(holder: str) -> str:
    ours = f"key.startsWith('{keys.MOORAGE}') && key != '{keys.MANAGED}'"
    kueues = [keys.LOCAL_QUEUE, keys.PRIORITY_CLASS, keys.MAX_EXEC]
    return f"{cel.all_of(holder, LABELS)}.filter(key, {ours} || key in {kueues})"


def cron_jobs() -> Policy:
    job = "object.spec.jobTemplate"
    holders = ("object", job, f"{job}.spec.template")
    return Policy(
        name="cronjobs",
        rules=[rule("batch", ["cronjobs"], CREATE, UPDATE)],
        condition=cel.queued(*holders),
        mutation=cel.joined(
            cel.opened(job, LABELS, ANNOTATIONS),
            cel.for_each_key(_handed_down("object"), job, LABELS, "object.metadata.labels[key]"),
            cel.stamp(job, keep=f"{_UPDATE} && {cel.queued(*map(cel.old, holders))}"),
        ),
    )


def _stamped(holder: str) -> str:
    return cel.has(holder, ANNOTATIONS, keys.SUBMITTER)


def deployments(accelerators: Accelerators) -> Policy:
    """For each kind that cannot be suspended. A new template rolls the pods, so it changes only with a user's edit."""
    # Pods that may take the default queue need a submitter too, and no stamp may pass unchecked.
    concerns_us = cel.either(
        [cel.queued("object", _POD), _stamped(_POD), cel.asks_for_accelerators(_POD, accelerators), cel.in_a_gang(_POD)]
    )
    before = cel.all_of("oldObject", LABELS)
    relabelled = (
        f"({_handed_down('object')} + {_handed_down('oldObject')}).exists(key, {_LABELS}[?key] != {before}[?key])"
    )
    edited = f"(!{_UPDATE} || {_POD} != {cel.old(_POD)} || {relabelled})"
    not_selected_by = "!(key in object.spec.?selector.?matchLabels.orValue({}))"
    # A label that moves from the object to its template is still in the file that was applied.
    withdrawn = (
        f"{_handed_down('oldObject')}.filter(key, !(key in {_LABELS}) && {not_selected_by}"
        f" && {cel.all_of(_POD, LABELS)}[?key] == {before}[?key]"
        f" && !{_LAST_APPLIED}.orValue('').contains('\"' + key + '\"'))"
    )
    copied = f"{_handed_down('object')}.filter(key, {not_selected_by})"
    plurals: dict[str, list[str]] = {}
    for each in (each for each in evictable() if each.resource.kind != LEADER_WORKER_SET):
        plurals.setdefault(each.resource.group, []).append(each.resource.plural)
    return Policy(
        name="deployments",
        rules=[rule(group, names, CREATE, UPDATE) for group, names in plurals.items()],
        spares_kube_system=True,
        condition=f"{edited} && ({concerns_us} || {_UPDATE} && {_stamped(cel.old(_POD))})",
        mutation=cel.joined(
            cel.opened(_POD, LABELS, ANNOTATIONS),
            cel.when(_UPDATE, cel.for_each_key(withdrawn, _POD, LABELS)),
            cel.for_each_key(copied, _POD, LABELS, "object.metadata.labels[key]"),
            cel.stamp(_POD, keep=_UPDATE),
        ),
    )


def replica_sets() -> Policy:
    """The stamp on a ReplicaSet's pods is believed, so one that a user writes there is corrected."""
    return Policy(
        name="replicasets",
        rules=[rule("apps", ["replicasets"], CREATE, UPDATE)],
        spares_kube_system=True,
        condition=f"{_stamped(_POD)} && !{cel.from_controller('apps', 'Deployment')}",
        mutation=cel.stamp(_POD, keep=_UPDATE),
    )
