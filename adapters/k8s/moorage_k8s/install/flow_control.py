"""The objects of API Priority and Fairness that keep an adapter's Lease out of the queue that its binds wait in.

By default the API server gives all calls of one account one flow, unless the account is in kube-system.
"""

from collections.abc import Iterable

from moorage_k8s.client.api import LEASES, Resource
from moorage_k8s.client.metadata import Json
from moorage_k8s.install.policies.policy import MADE_BY

NAME = "moorage-leases"
_GROUP = "flowcontrol.apiserver.k8s.io"
SCHEMAS = Resource(_GROUP, ("v1",), "flowschemas", "FlowSchema")
LEVELS = Resource(_GROUP, ("v1",), "prioritylevelconfigurations", "PriorityLevelConfiguration")
# After Kubernetes' own schemas for its components, and before those for all service accounts and all users.
_PRECEDENCE = 1000
# Of the 245 that Kubernetes' own levels have. The seats are lent to no other level.
_SHARES = 2


def manifests(namespaces: Iterable[str]) -> list[Json]:
    """An adapter may call under any name, so the schema goes by the namespace of the Lease.

    Any user's calls can then match it. So it has a level of its own, and not that of Kubernetes' leader elections.
    """
    queuing = {"queues": 16, "handSize": 4, "queueLengthLimit": 50}
    limited = {
        "nominalConcurrencyShares": _SHARES,
        "lendablePercent": 0,
        "limitResponse": {"type": "Queue", "queuing": queuing},
    }
    leases = {
        "verbs": ["get", "create", "update"],
        "apiGroups": [LEASES.group],
        "resources": [LEASES.plural],
        "namespaces": sorted(set(namespaces)),
    }
    schema = {
        "priorityLevelConfiguration": {"name": NAME},
        "matchingPrecedence": _PRECEDENCE,
        "distinguisherMethod": {"type": "ByUser"},
        "rules": [
            {"subjects": [{"kind": "Group", "group": {"name": "system:authenticated"}}], "resourceRules": [leases]}
        ],
    }
    metadata = {"name": NAME, "labels": {MADE_BY: "moorage"}}
    return [
        {"apiVersion": f"{_GROUP}/v1", "kind": resource.kind, "metadata": metadata, "spec": spec}
        for resource, spec in ((LEVELS, {"type": "Limited", "limited": limited}), (SCHEMAS, schema))
    ]
