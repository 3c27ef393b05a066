"""The policies that close a way around the queues, or warn of a queue label that does nothing."""

import json

from moorage.manifests import keys
from moorage.manifests.configuration import terms
from moorage.model.accelerators import Accelerators
from moorage_k8s.cache.definitions import KUEUE
from moorage_k8s.client.api import PODS
from moorage_k8s.core import label_names
from moorage_k8s.install.policies import pods
from moorage_k8s.install.policies.policy import CREATE, UPDATE, Policy, label_is, rule
from moorage_k8s.kinds import INTEGRATIONS, cel
from moorage_k8s.kinds.cel import ANNOTATIONS, LABELS
from moorage_k8s.kinds.integration import suspendable

# Kinds that are not integrations, and whose queue label is used or is copied from something else.
_NEVER_WARNED = {
    "": ["pods", "podtemplates", "endpoints", "persistentvolumeclaims"],
    "batch": ["cronjobs"],
    "apps": ["replicasets", "controllerrevisions"],
}
_WAS_HELD = f"request.operation == '{UPDATE}' && {cel.has('oldObject', LABELS, label_names.HELD)}"


def other_kinds() -> Policy:
    never_warned = dict(_NEVER_WARNED)
    for resource in (each.resource for each in reversed(INTEGRATIONS.values())):
        never_warned[resource.group] = [resource.plural, *never_warned.get(resource.group, ())]
    return Policy(
        name="other-kinds",
        rules=[rule("*", ["*"], CREATE, UPDATE)],
        excluded=[rule(group, plurals, "*") for group, plurals in never_warned.items()],
        selectors=[[label_is(key, "Exists")] for key in keys.QUEUE_LABELS],
        only_warns=True,
        checks=[
            (
                f"!{cel.queued('object')} || has(object.metadata.ownerReferences)",
                "'Moorage does not queue a ' + request.kind.kind + ', so a queue label on it has no effect by itself. "
                "If it makes Jobs or pods, see that they get the label.'",
            )
        ],
    )


def _unchanged(field: str, *names: str) -> str:
    now, before = (cel.all_of(holder, field) for holder in ("object", "oldObject"))
    return f"{list(names)}.all(key, {now}[?key] == {before}[?key])"


POD_UPDATES = Policy(
    name="pod-updates",
    rules=[rule("", ["pods"], UPDATE)],
    selectors=[
        [label_is(key, "Exists")] for key in (keys.MANAGED, label_names.KUEUE_MANAGED, label_names.KUEUE_POD_SET)
    ],
    checks=[
        (
            f"{_unchanged(LABELS, keys.MANAGED)} && {_unchanged(ANNOTATIONS, keys.SUBMITTER)}",
            json.dumps(f"{keys.MANAGED} and {keys.SUBMITTER} are fixed when a pod is created. Leave them as they are."),
        ),
        (
            f"{_unchanged(ANNOTATIONS, *label_names.RANK_ANNOTATIONS)} || {cel.FROM_ADAPTER}",
            json.dumps(f"Only Moorage sets {', '.join(label_names.RANK_ANNOTATIONS)}. Leave them as they are."),
        ),
        (
            f"!{pods.gated('oldObject', label_names.GATES)} "
            f"|| {pods.gated('object', label_names.GATES)} || {cel.FROM_ADAPTER}",
            json.dumps(
                f"Only Moorage removes the scheduling gate {label_names.GATE}, or Kueue's, once the pod is admitted."
            ),
        ),
        (
            f"{_unchanged(LABELS, label_names.KUEUE_MANAGED, label_names.KUEUE_POD_SET)} || {cel.FROM_ADAPTER}",
            json.dumps(
                f"Moorage knows Kueue's pods by {label_names.KUEUE_MANAGED} and {label_names.KUEUE_POD_SET}. "
                "Leave them."
            ),
        ),
    ],
)
NODE_NAME = Policy(
    name="node-name",
    rules=pods.NEW_PODS,
    selectors=[[label_is(keys.MANAGED, "In", pods.REFUSED)]],
    checks=[
        (
            "false",
            "'A queued pod cannot set spec.nodeName, which would start it without admission. "
            "To ask for one node, use a nodeSelector on kubernetes.io/hostname.'",
        )
    ],
)
_SCALE_DOWN_KEYS = [*label_names.NO_SCALE_DOWN, label_names.KEPT_NODE]


def _other_annotations_stay(one: str, other: str) -> str:
    these, those = cel.all_of(one, ANNOTATIONS), cel.all_of(other, ANNOTATIONS)
    return f"{these}.all(key, key in {_SCALE_DOWN_KEYS} || {these}[?key] == {those}[?key])"


# RBAC cannot limit a patch to some fields.
NODE_UPDATES = Policy(
    name="node-updates",
    rules=[rule("", ["nodes"], UPDATE)],
    condition=f"{cel.USER}.matches('^system:serviceaccount:[^:]+:moorage-adapter$')",
    checks=[
        (
            f"object.spec == oldObject.spec && {cel.all_of('object', LABELS)} == {cel.all_of('oldObject', LABELS)}"
            f" && {_other_annotations_stay('object', 'oldObject')} && {_other_annotations_stay('oldObject', 'object')}",
            json.dumps("The adapter may change only the annotations that keep a node from being scaled down."),
        )
    ],
)
UNQUEUED = "unqueued"


def unqueued(accelerators: Accelerators) -> Policy:
    allowed = f"{cel.optional('namespaceObject', LABELS, label_names.ALLOW_UNQUEUED)}.orValue('') == 'true'"
    asks = cel.asks_for_accelerators("object", accelerators)
    return Policy(
        name=UNQUEUED,
        rules=pods.NEW_PODS,
        selectors=[[label_is(keys.MANAGED, "NotIn", keys.BY_PARENT, keys.BY_ITSELF, pods.REFUSED)]],
        spares_kube_system=True,
        checks=[
            (
                f"!{asks} || ({allowed} && !{pods.IS_PROBE}) || {pods.SERVES_A_NODE}",
                f"'A pod that asks for accelerators needs a queue. Label it, or what makes it, with "
                f"{keys.LOCAL_QUEUE}, or ask for a LocalQueue named default in the namespace ' "
                "+ request.namespace + '.'",
            )
        ],
    )


def local_queue_terms() -> Policy:
    """Whoever may edit a namespace's objects may edit its LocalQueues, but not what those above have given them."""
    names = list(terms.ANNOTATIONS.values())

    def given(holder: str) -> str:
        """What is set from above, as a list. It is empty for a queue that has none of it, or that is not there."""
        annotations, weight = cel.all_of(holder, ANNOTATIONS), f"string({holder}.?spec.?fairSharing.?weight.orValue(1))"
        values = f"{names}.filter(key, key in {annotations}).map(key, key + '=' + {annotations}[key])"
        return f"({holder} == null ? [] : {values} + ({weight} == '1' ? [] : [{weight}]))"

    before, after = given("oldObject"), given("object")
    stays = f"({before} == [] || object.?spec.?clusterQueue == oldObject.?spec.?clusterQueue)"
    goes_with_namespace = "request.operation == 'DELETE' && has(namespaceObject.metadata.deletionTimestamp)"
    is_above = f"authorizer.group('{KUEUE}').resource('clusterqueues').check('update').allowed()"
    message = (
        "A LocalQueue's budget, terms, weight, members and managers are set by those who may edit ClusterQueues. "
        "Ask one of them."
    )
    return Policy(
        name="local-queue-terms",
        rules=[rule(KUEUE, ["localqueues"], CREATE, UPDATE, "DELETE")],
        checks=[(f"({after} == {before} && {stays}) || ({goes_with_namespace}) || {is_above}", json.dumps(message))],
    )


def held_label() -> Policy:
    """Only the adapter says what is held. It corrects rather than refuses, so that `kubectl replace` still works."""
    resources = (*(each.resource for each in suspendable().values()), PODS)
    return Policy(
        name="held-label",
        rules=[rule(each.group, [each.plural], CREATE, UPDATE) for each in resources],
        # A selector matches an update if the object has the label before it or after it.
        selectors=[[label_is(label_names.HELD, "Exists")]],
        condition=f"!{cel.FROM_ADAPTER}",
        mutation=cel.when(
            _WAS_HELD,
            cel.joined(cel.opened("object", LABELS), cel.put("object", LABELS, label_names.HELD, "'true'")),
            cel.for_each_key(
                f"{cel.all_of('object', LABELS)}.filter(key, key == '{label_names.HELD}')", "object", LABELS
            ),
        ),
    )
