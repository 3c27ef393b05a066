"""How many volumes a node attaches for each CSI driver, and who uses a ReadWriteOncePod claim."""

from collections import Counter
from collections.abc import Collection, Iterable

from moorage.model.fleet import ATTACHED_VOLUMES
from moorage.model.value import Resources
from moorage_k8s.core.model.objects import Pod
from moorage_k8s.core.model.related_objects import RelatedObjects, find

# A driver, and what tells one of its volumes from the others.
_Attachment = tuple[str, str]


def _attachments(related: RelatedObjects, namespace: str, claims: Iterable[str]) -> set[_Attachment]:
    """Only those of drivers that have a limit somewhere. An unbound claim stands for the volume that it will get."""
    found = set()
    for name in claims if related.limited_drivers else ():
        claim = find(related.claims, namespace, name)
        if claim and (volume := find(related.volumes, "", claim.volume)):
            found.add((volume.driver, volume.handle))
        elif claim and (storage_class := find(related.storage_classes, "", claim.asks.storage_class)):
            found.add((storage_class.driver, claim.uid))
    return {each for each in found if each[0] in related.limited_drivers}


def _as_resources(attachments: set[_Attachment]) -> Counter[str]:
    return Counter(ATTACHED_VOLUMES + driver for driver, _ in attachments)


def needed_by(related: RelatedObjects, namespace: str, claims: Iterable[str]) -> Resources:
    return dict(_as_resources(_attachments(related, namespace, claims)))


def limits_of(related: RelatedObjects, node: str) -> Resources:
    drivers = find(related.csi_nodes, "", node) or {}
    return {ATTACHED_VOLUMES + driver: most for driver, most in drivers.items() if most is not None}


def attached_to(related: RelatedObjects, node: str, arriving: Iterable[Pod] = ()) -> Counter[str]:
    """A volume that several pods use is attached once."""
    pods = (*related.neighbours.pods_with_claims_on(node), *arriving)
    return _as_resources(set().union(*(_attachments(related, pod.namespace, pod.claims) for pod in pods)))


def exceeded_by(related: RelatedObjects, node: str, arriving: Collection[Pod]) -> str:
    """The resource whose limit these pods would pass, if there is one."""
    if not (limits := limits_of(related, node)):
        return ""
    before, after = attached_to(related, node), attached_to(related, node, arriving)
    return next((name for name, most in limits.items() if after[name] > max(most, before[name])), "")


def is_for_one_pod(related: RelatedObjects, namespace: str, name: str) -> bool:
    claim = find(related.claims, namespace, name)
    return claim is not None and "ReadWriteOncePod" in claim.asks.access


def sole_user(related: RelatedObjects, namespace: str, name: str, own: Collection[str]) -> Pod | None:
    """The pod that has a ReadWriteOncePod claim, unless its uid is among `own`."""
    users = related.neighbours.users_of(namespace, name) if is_for_one_pod(related, namespace, name) else ()
    return next((pod for pod in users if pod.uid not in own), None)
