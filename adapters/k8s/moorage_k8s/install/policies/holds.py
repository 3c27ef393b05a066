"""The policy that lets only the adapter say which objects admission holds."""

from moorage_k8s.client.api import PODS
from moorage_k8s.core import label_names
from moorage_k8s.install.policies.policy import CREATE, UPDATE, Policy, label_is, rule
from moorage_k8s.integrations import cel
from moorage_k8s.integrations.cel import LABELS
from moorage_k8s.integrations.integration import suspendable

_WAS_HELD = f"request.operation == '{UPDATE}' && {cel.has('oldObject', LABELS, label_names.HELD)}"


def held_label() -> Policy:
    """It corrects rather than refuses, so that `kubectl replace` of a held Job's own file still works."""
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
