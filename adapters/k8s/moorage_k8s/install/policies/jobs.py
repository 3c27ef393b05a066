"""The policies that keep queued objects of each suspendable kind suspended until the adapter resumes them."""

import json

from moorage.manifests import keys
from moorage.model.accelerators import Accelerators
from moorage.model.federation import COPIED
from moorage_k8s.client.metadata import Json
from moorage_k8s.core import label_names
from moorage_k8s.install.policies.policy import CREATE, NO_QUEUE_LABEL, UPDATE, Policy, rule
from moorage_k8s.kinds import cel
from moorage_k8s.kinds.cel import ANNOTATIONS, LABELS
from moorage_k8s.kinds.integration import SuspendableIntegration, suspendable

_WRAPPERS = ("AppWrapper", "TrainJob")
_FROM_CRON = f"{cel.has('object', ANNOTATIONS, keys.SUBMITTER)} && {cel.from_controller('batch', 'CronJob')}"
# Tools that apply a file send `suspend: true` again whenever the file has it, with no wish to stop the Job. Some keep
# the file that they last applied. For the others, the file is taken to say what it said when the Job was created.
_LAST_APPLIED = cel.optional("oldObject", ANNOTATIONS, "kubectl.kubernetes.io/last-applied-configuration")
_SERVER_SIDE_APPLY = (
    f"object.metadata.?managedFields.orValue([]).exists(entry, entry.?manager.orValue('') == {cel.FIELD_MANAGER}"
    " && entry.?operation.orValue('') == 'Apply')"
)
_REAPPLIED_BY_ADAPTER = f"{cel.FIELD_MANAGER} == '{label_names.REAPPLYING_FIELD_MANAGER}' && {cel.MAY_BIND}"


def _same_file_applied(integration: SuspendableIntegration) -> str:
    return cel.either(
        [
            f"{cel.FIELD_MANAGER} in ['kubectl-client-side-apply', 'argocd-controller']"
            f" && {_LAST_APPLIED}.orValue('').contains('\"{integration.suspend_path[-1]}\":true')",
            f"({_SERVER_SIDE_APPLY} || {cel.FIELD_MANAGER} in ['helm', 'kubectl-replace'])"
            f" && {cel.has('oldObject', ANNOTATIONS, label_names.CREATED_SUSPENDED)}",
        ]
    )


def _manage(integration: SuspendableIntegration, *also: str) -> str:
    return cel.joined(
        *also,
        cel.opened("object", ANNOTATIONS),
        cel.when(f"!({_FROM_CRON})", cel.stamp("object")),
        cel.without_annotations(label_names.ATTEMPT, label_names.CANCELLED),
        cel.when(
            integration.cel_suspended("object"),
            cel.put("object", ANNOTATIONS, label_names.CREATED_SUSPENDED, "'true'"),
        ),
        integration.cel_prepare(is_update=False),
        cel.set_field(integration.suspend_path, "true"),
    )


def _keep_if(condition: str, key: str) -> str:
    """Gives an annotation the value that it had, or else removes it."""
    restore = cel.put("object", ANNOTATIONS, key, f"oldObject.metadata.annotations['{key}']")
    return cel.when(f"{condition} && {cel.has('oldObject', ANNOTATIONS, key)}", restore, cel.without_annotations(key))


def _keep_queue(integration: SuspendableIntegration) -> str:
    """An object that would be left with no queue gets back the one that it had."""
    holding = f"{integration.cel_label_maps('oldObject')}.filter(labels, key in labels)"
    lost = f"{list(keys.QUEUE_LABELS)}.filter(key, size({holding}) > 0)"
    restore = cel.joined(cel.opened("object", LABELS), cel.for_each_key(lost, "object", LABELS, f"{holding}[0][key]"))
    return cel.when(f"!{integration.cel_queued('object')}", restore)


def _keep_managed(integration: SuspendableIntegration) -> str:
    was_queued, was_suspended = integration.cel_queued("oldObject"), integration.cel_suspended("oldObject")
    # The owner's "resume" lifts its own pause, and the object then waits for admission like any other.
    released = f"({was_suspended} && !{integration.cel_suspended('object')})"
    suspend, resume = (cel.set_field(integration.suspend_path, value) for value in ("true", "false"))
    return cel.joined(
        _keep_queue(integration),
        cel.opened("object", ANNOTATIONS),
        cel.when(f"!({_REAPPLIED_BY_ADAPTER})", cel.stamp("object", keep=was_queued)),
        _keep_if("true", label_names.CREATED_SUSPENDED),
        _keep_if(f"{was_queued} && !{released}", label_names.ATTEMPT),
        _keep_if(was_queued, label_names.CANCELLED),
        integration.cel_prepare(is_update=True),
        cel.when(was_suspended, suspend, cel.when(_same_file_applied(integration), resume)),
    )


def _checks_for(integration: SuspendableIntegration, rules: list[Json]) -> list[Policy]:
    """An object that failed one before may still be edited, or nothing could remove its finalizers."""
    was_queued = f"request.operation == '{UPDATE}' && {integration.cel_queued('oldObject')}"
    checks = [
        (f"({test}) || ({was_queued} && !({cel.of_old_object(test)}))", json.dumps(f"Moorage cannot queue it: {why}"))
        for test, why in integration.cel_checks()
    ]
    condition = f"{integration.cel_runs_here()} && {integration.cel_queued('object')}"
    name = f"{integration.resource.kind.lower()}-requirements"
    return [Policy(name=name, rules=rules, condition=condition, checks=checks)] if checks else []


def _policies_for(
    integration: SuspendableIntegration, local_queue_version: str, accelerators: Accelerators
) -> list[Policy]:
    plural, runs_here = integration.resource.plural, integration.cel_runs_here()
    group, versions = integration.resource.group, integration.policy_versions
    created, updated = ([rule(group, [plural], operation, versions=versions)] for operation in (CREATE, UPDATE))
    queued, needs_accelerators = integration.cel_queued("object"), cel.asks_for_accelerators("pod", accelerators)
    return [
        *_checks_for(integration, [*created, *updated]),
        Policy(
            name=f"{integration.resource.kind.lower()}-updates",
            rules=updated,
            condition=f"!{cel.FROM_ADAPTER} && {runs_here} && ({queued} || {integration.cel_queued('oldObject')})",
            mutation=_keep_managed(integration),
        ),
        # Policies run in no set order, so the one that gives a queue also suspends.
        Policy(
            name=f"default-queue-{plural}",
            rules=created,
            selectors=[NO_QUEUE_LABEL],
            spares_kube_system=True,
            default_queue=local_queue_version,
            refused_if_unknown=integration.cel_asks(needs_accelerators),
            condition=f"{runs_here} && !{queued}",
            mutation=_manage(integration, cel.opened("object", LABELS), cel.TAKE_DEFAULT_QUEUE),
        ),
        Policy(
            name=plural,
            rules=created,
            condition=f"{runs_here} && {queued}",
            condition_in_mutation=True,
            mutation=_manage(integration),
        ),
    ]


# A hub's Job is managed where its copy runs. Here only its submitter is recorded.
_HUBS_JOBS = [
    Policy(
        name=f"hub-{name}",
        rules=[rule("batch", ["jobs"], operation)],
        condition=f"object.spec.?managedBy.orValue('') == '{COPIED}'",
        mutation=cel.joined(cel.opened("object", ANNOTATIONS), stamp),
    )
    for name, operation, stamp in (
        ("job-updates", UPDATE, cel.stamp("object", keep="true")),
        ("jobs", CREATE, cel.when(f"!({_FROM_CRON})", cel.stamp("object"))),
    )
]


def _wrapped_work() -> Policy:
    """These two parents cannot be searched for a queue label on every template that they pass on."""
    kinds = [each for each in suspendable().values() if {*_WRAPPERS} & {*each.creators()}]
    marked = f".exists(labels, '{label_names.KUEUE_POD_SET}' in labels)"
    runs_pod_by_pod = cel.either(
        f"object.kind == '{each.resource.kind}' && {each.cel_queued('object')}"
        f" && !{each.cel_suspended('object')} && !{each.cel_label_maps('object')}{marked}"
        for each in kinds
    )
    why = "Moorage cannot queue it: only its pods name a queue. Put the queue label on its AppWrapper or TrainJob."
    return Policy(
        name="wrapped-work",
        rules=[rule(each.resource.group, [each.resource.plural], CREATE) for each in kinds],
        condition=cel.controlled_by(*_WRAPPERS),
        checks=[(f"!{runs_pod_by_pod}", json.dumps(why))],
    )


def policies(local_queue_version: str, accelerators: Accelerators) -> list[Policy]:
    by_kind = (_policies_for(each, local_queue_version, accelerators) for each in reversed(suspendable().values()))
    return [*_HUBS_JOBS, _wrapped_work(), *(policy for of_kind in by_kind for policy in of_kind)]
