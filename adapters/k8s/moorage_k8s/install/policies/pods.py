"""The policies for pods, which above all keep new ones from kube-scheduler until Moorage has chosen their nodes."""

from collections.abc import Sequence

from moorage.manifests import keys
from moorage.model.accelerators import Accelerators
from moorage.model.fleet import DEVICE_CLASS_RESOURCE
from moorage_k8s.core import label_names
from moorage_k8s.install.policies.policy import CREATE, NO_QUEUE_LABEL, UPDATE, Policy, label_is, rule
from moorage_k8s.kinds import cel
from moorage_k8s.kinds.cel import ANNOTATIONS, LABELS
from moorage_k8s.kinds.declared import declared
from moorage_k8s.kinds.integration import evictable

NEW_PODS = (rule("", ["pods"], CREATE),)
# A mutation cannot refuse. It gives the managed label this value, which a guard selects, and other pods meet no guard.
REFUSED = "refused"
PROBE = "moorage-probe-"
_MARKS = [keys.MANAGED, label_names.KUEUE_POD_SET, *keys.QUEUE_LABELS]
# `install` sees the guard against unqueued pods in force by a dry run, whatever queues or labels its namespace has.
IS_PROBE = f"(request.dryRun && object.metadata.?generateName.orValue('') == '{PROBE}')"
SERVES_A_NODE = cel.either(
    [cel.has("object", ANNOTATIONS, "kubernetes.io/config.mirror"), cel.from_controller("apps", "DaemonSet")]
)


def gated(pod: str, gates: Sequence[str] = (label_names.GATE,)) -> str:
    return f"{pod}.spec.?schedulingGates.orValue([]).exists(gate, gate.name in {list(gates)})"


def _delegated() -> str:
    """Leaves the pod to kube-scheduler, which alone can allocate devices, once Moorage has chosen its node."""
    gate = f"{{'name': '{label_names.GATE}'}}"
    add_gate = cel.when(
        "has(object.spec.schedulingGates)",
        cel.when(f"!{gated('object')}", cel.add("'/spec/schedulingGates/-'", gate)),
        cel.add("'/spec/schedulingGates'", f"[{gate}]"),
    )
    return cel.joined(cel.add("'/spec/schedulerName'", "'default-scheduler'"), add_gate)


def dra_pods(extended_resources: Sequence[str]) -> Policy:
    """For resources that DRA may serve. It gives the same pod whether it comes before the pod is claimed or after."""
    return Policy(
        name="dra-pods",
        rules=NEW_PODS,
        spares_kube_system=True,
        # The policy that claims the pod refuses it while the webhook is down.
        best_effort=True,
        condition=cel.asks_for_one_of("object", [*extended_resources, f"{DEVICE_CLASS_RESOURCE}*"]),
        mutation=cel.joined(
            cel.opened("object", ANNOTATIONS),
            cel.put("object", ANNOTATIONS, label_names.NEEDS_ALLOCATION, "'true'"),
            cel.when(f"object.spec.?schedulerName.orValue('') == '{label_names.SCHEDULER}'", _delegated()),
        ),
    )


def _held_back() -> str:
    scheduled = cel.when(
        f"has(object.spec.resourceClaims) || {cel.has('object', ANNOTATIONS, label_names.NEEDS_ALLOCATION)}",
        _delegated(),
        cel.add("'/spec/schedulerName'", f"'{label_names.SCHEDULER}'"),
    )
    refused = cel.put("object", LABELS, keys.MANAGED, f"'{REFUSED}'")
    unassigned = cel.without_annotations(*label_names.RANK_ANNOTATIONS)
    return cel.when("has(object.spec.nodeName)", refused, cel.joined(scheduled, unassigned))


def _manage(*also: str) -> str:
    controller = cel.either(
        cel.from_controller("apps", each) for each in sorted({each.pod_owner for each in evictable()})
    )
    return cel.joined(
        cel.opened("object", LABELS, ANNOTATIONS),
        *also,
        cel.put("object", LABELS, keys.MANAGED, f"'{keys.BY_ITSELF}'"),
        cel.when(f"!({cel.has('object', ANNOTATIONS, keys.SUBMITTER)} && {controller})", cel.stamp("object")),
        _held_back(),
    )


def _has_marks_of_a_declared_kind() -> str:
    workload = f"{cel.optional('object', ANNOTATIONS, label_names.KUEUE_WORKLOAD)}.orValue('')"
    of_a_kind = f"{[f'{name.lower()}-' for name in declared()]}.exists(prefix, {workload}.startsWith(prefix))"
    return f"({of_a_kind} && !{cel.has('object', LABELS, label_names.KUEUE_MANAGED)})"


def policies(local_queue_version: str, accelerators: Accelerators) -> list[Policy]:
    of_a_job = cel.either([cel.owned_by("Job"), _has_marks_of_a_declared_kind()])
    helpers = list(dict.fromkeys(label for each in declared().values() for label in each.declaration.helper_pods))
    no_helper = [label_is(key, "NotIn", value) for key, value in helpers]
    unlabelled = f"!{cel.has('object', LABELS, keys.MANAGED)}"
    inherited = f"({cel.has('object', LABELS, label_names.KUEUE_POD_SET)} && {unlabelled} && {of_a_job})"
    not_a_jobs = label_is(keys.MANAGED, "NotIn", keys.BY_PARENT)
    says_managed = f"{cel.optional('object', LABELS, keys.MANAGED)}.orValue('') == '{keys.BY_ITSELF}'"
    # Another member may name the queue for it.
    in_a_group = cel.has("object", LABELS, keys.GROUP)
    queued = cel.either([cel.queued("object"), says_managed, in_a_group, cel.in_a_gang_of_its_parent("object")])
    needs_accelerators = cel.asks_for_accelerators("object", accelerators)
    needs_a_queue = cel.either([needs_accelerators, cel.in_a_gang("object")])
    return [
        Policy(
            name="job-pods",
            rules=NEW_PODS,
            selectors=[[label_is(keys.MANAGED, "In", keys.BY_PARENT), *no_helper]],
            mutation=_held_back(),
        ),
        # Such a pod is made from a marked template once its gang has gone. Without the marks it is like any other.
        Policy(
            name="helper-pods",
            rules=NEW_PODS,
            selectors=[[label_is(key, "In", value)] for key, value in helpers],
            mutation=cel.for_each_key(f"object.metadata.labels.filter(key, key in {_MARKS})", "object", LABELS),
        ),
        # The template of a Job that Kueue started can no longer be given Moorage's label.
        Policy(
            name="inherited-job-pods",
            rules=NEW_PODS,
            selectors=[
                [label_is(label_names.KUEUE_POD_SET, "Exists"), label_is(keys.MANAGED, "DoesNotExist"), *no_helper]
            ],
            condition=of_a_job,
            mutation=cel.joined(cel.put("object", LABELS, keys.MANAGED, f"'{keys.BY_PARENT}'"), _held_back()),
        ),
        # Policies run in no set order, so the one that gives a queue also holds the pod back.
        Policy(
            name="default-queue-pods",
            rules=NEW_PODS,
            selectors=[[not_a_jobs, *NO_QUEUE_LABEL, label_is(keys.GROUP, "DoesNotExist")]],
            spares_kube_system=True,
            default_queue=local_queue_version,
            refused_if_unknown=needs_accelerators,
            condition=f"{needs_a_queue} && !{SERVES_A_NODE} && !{IS_PROBE} && !{inherited}",
            mutation=_manage(cel.TAKE_DEFAULT_QUEUE),
        ),
        Policy(
            name="queued-pods",
            rules=NEW_PODS,
            selectors=[[not_a_jobs]],
            spares_kube_system=True,
            condition=f"{queued} && !{SERVES_A_NODE} && !{inherited}",
            mutation=_manage(),
        ),
    ]


_REASON = "object.status.?reason.orValue('')"
_REJECTED = cel.either(
    [
        f"{_REASON}.startsWith('OutOf')",
        f"{_REASON} in {list(label_names.NODE_REJECTIONS)}",
        f"{_REASON} == 'Evicted' && object.status.?message.orValue('').startsWith('{label_names.REJECTION_MESSAGE}')",
    ]
)
_MARKED = f"object.status.?conditions.orValue([]).exists(each, each.type == '{label_names.NODE_FAULT}')"
_NODE_FAULT = f"{{'type': '{label_names.NODE_FAULT}', 'status': 'True', 'reason': 'RejectedByKubelet'}}"

# Gives a pod that its kubelet rejected the condition that its Job's failure policy ignores.
REJECTED_PODS = Policy(
    name="rejected-pods",
    rules=[rule("", ["pods/status"], UPDATE)],
    selectors=[[label_is(keys.MANAGED, "In", keys.BY_PARENT)]],
    best_effort=True,
    condition=f"object.status.?phase.orValue('') == 'Failed' && {_REJECTED} && !{_MARKED}",
    mutation=cel.when(
        "has(object.status.conditions)",
        cel.add("'/status/conditions/-'", _NODE_FAULT),
        cel.add("'/status/conditions'", f"[{_NODE_FAULT}]"),
    ),
)
