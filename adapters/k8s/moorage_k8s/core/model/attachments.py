"""How many volumes a node attaches for each CSI driver, and who uses a ReadWriteOncePod claim."""

from collections import Counter
from collections.abc import Collection, Iterable

from moorage.model.fleet import ATTACHED_VOLUMES
from moorage.model.value import Resources
from moorage_k8s.core.model.objects import Pod
from moorage_k8s.core.model.related_objects import Surroundings, find

# A driver, and what tells one of its volumes from the others.
_Attachment = tuple[str, str]


def _attachments(around: Surroundings, namespace: str, claims: Iterable[str]) -> set[_Attachment]:
    """Only those of drivers that have a limit somewhere. An unbound claim stands for the volume that it will get."""
    found = set()
    for name in claims if around.limited_drivers else ():
        claim = find(around.claims, namespace, name)
        if claim and (volume := find(around.volumes, "", claim.volume)):
            found.add((volume.driver, volume.handle))
        elif claim and (storage_class := find(around.storage_classes, "", claim.asks.storage_class)):
            found.add((storage_class.driver, claim.uid))
    return {each for each in found if each[0] in around.limited_drivers}


def _as_resources(attachments: set[_Attachment]) -> Counter[str]:
    return Counter(ATTACHED_VOLUMES + driver for driver, _ in attachments)


def _of_pods(around: Surroundings, pods: Iterable[Pod]) -> Counter[str]:
    return _as_resources(set().union(*(_attachments(around, pod.namespace, pod.claims) for pod in pods)))


def needed_by(around: Surroundings, namespace: str, claims: Iterable[str]) -> Resources:
    return dict(_as_resources(_attachments(around, namespace, claims)))


def limits_of(around: Surroundings, node: str) -> Resources:
    drivers = find(around.csi_nodes, "", node) or {}
    return {ATTACHED_VOLUMES + driver: most for driver, most in drivers.items() if most is not None}


def attached_to(around: Surroundings, node: str, arriving: Iterable[Pod] = ()) -> Counter[str]:
    """A volume that several pods use is attached once."""
    return _of_pods(around, (*around.neighbours.pods_with_claims_on(node), *arriving))


def exceeded_by(around: Surroundings, node: str, arriving: Collection[Pod]) -> str:
    """The resource whose limit these pods would pass, if there is one."""
    if not (limits := limits_of(around, node)):
        return ""
    before, after = attached_to(around, node), attached_to(around, node, arriving)
    return next((name for name, most in limits.items() if after[name] > max(most, before[name])), "")


def is_for_one_pod(around: Surroundings, namespace: str, name: str) -> bool:
    claim = find(around.claims, namespace, name)
    return claim is not None and "ReadWriteOncePod" in claim.asks.access


def sole_user(around: Surroundings, namespace: str, name: str, own: Collection[str]) -> Pod | None:
    """The pod that has a ReadWriteOncePod claim, unless its uid is among `own`."""
    users = around.neighbours.users_of(namespace, name) if is_for_one_pod(around, namespace, name) else ()
    return next((pod for pod in users if pod.uid not in own), None)
