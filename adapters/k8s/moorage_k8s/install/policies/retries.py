"""The policy that gives a pod which its kubelet rejected the condition that its Job's failure policy ignores."""

from moorage.manifests import keys
from moorage_k8s.core import label_names
from moorage_k8s.install.policies.policy import UPDATE, Policy, label_is, rule
from moorage_k8s.integrations import cel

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
