"""Where a volume claim lets its pods run, and what a claim that waits for its first consumer must be told."""

from collections.abc import Iterable, Iterator

from moorage.model.fleet import Node, Requirement, Selector
from moorage.model.matching import NODE_NAME_FIELD, affinity_allows, selects
from moorage.model.value import Value
from moorage_k8s.core.model.affinity import Affinity, both, either
from moorage_k8s.core.model.objects import Pod
from moorage_k8s.core.model.related_objects import RelatedObjects, StorageClass, Volume, VolumeClaim, find


class VolumeChoice(Value, frozen=True):
    namespace: str = ""
    claim: str = ""
    claim_uid: str = ""
    node: str = ""
    # A volume that exists, at the version that was seen. With none, one is made for the node.
    volume: str = ""
    version: str = ""


def _suits(volume: Volume, claim: VolumeClaim) -> bool:
    offers, asks = volume.offers, claim.asks
    return (
        (offers.storage_class, offers.mode) == (asks.storage_class, asks.mode)
        and offers.size >= asks.size
        and offers.access >= asks.access
        and selects(claim.selector, volume.labels)
    )


def _candidates(related: RelatedObjects, namespace: str, name: str, claim: VolumeClaim) -> dict[str, Volume]:
    """The volumes that exist and could serve a claim: the one that is kept for it, or else those that are free."""
    suitable = {key: each for key, each in related.volumes.get("", {}).items() if _suits(each, claim)}
    kept = {key: each for key, each in suitable.items() if each.kept_for == (namespace, name)}
    return kept or {key: each for key, each in suitable.items() if each.available and not each.kept_for}


def _class_awaiting_consumer(related: RelatedObjects, claim: VolumeClaim) -> StorageClass | None:
    found = find(related.storage_classes, "", claim.asks.storage_class)
    return found if found and found.waits_for_consumer and not claim.volume else None


def _where_installed(related: RelatedObjects, driver: str) -> Affinity:
    known = find(related.csi_drivers, "", driver)
    if not (known and known.must_be_installed):
        return ()
    lacking = tuple(sorted(name for name, drivers in related.csi_nodes.get("", {}).items() if driver not in drivers))
    return (Selector((Requirement(NODE_NAME_FIELD, "NotIn", lacking),)),) if lacking else ()


def _where_provisioned(related: RelatedObjects, claim: VolumeClaim, storage_class: StorageClass) -> Affinity | None:
    """None if no node has the storage. Once a node is selected, what is left there may be without this very volume."""
    if not storage_class.provisions:
        return None
    allowed = both(storage_class.node_affinity, _where_installed(related, storage_class.driver))
    driver = find(related.csi_drivers, "", storage_class.driver)
    if claim.selected_node or not (driver and driver.reports_capacity):
        return allowed
    capacities = (each for names in related.storage_capacities.values() for each in names.values())
    roomy = [
        (each.nodes,)
        for each in capacities
        if each.nodes is not None
        and each.storage_class == claim.asks.storage_class
        and each.largest_volume >= claim.asks.size
    ]
    return both(allowed, either(roomy)) if roomy else None


def reach(related: RelatedObjects, namespace: str, name: str) -> Affinity | str:
    """The nodes on which the claim can be used, or why there are none yet."""
    claim = find(related.claims, namespace, name)
    if claim is None or claim.deleted:
        return f'Its volume claim "{name}" {"is being deleted" if claim else "does not exist"}.'
    if claim.bound and (volume := find(related.volumes, "", claim.volume)):
        return both(volume.node_affinity, _where_installed(related, volume.driver))
    storage_class = _class_awaiting_consumer(related, claim)
    if storage_class is None:
        return f'Its volume claim "{name}" is not bound yet.'
    volumes = _candidates(related, namespace, name, claim).values()
    options = [each.node_affinity for each in volumes]
    new_volume = _where_provisioned(related, claim, storage_class)
    if new_volume is not None and not any(each.kept_for for each in volumes):
        options.append(new_volume)
    if options:
        return either(options)
    if storage_class.provisions:
        return f'No CSIStorageCapacity of "{claim.asks.storage_class}" has room for its claim "{name}".'
    return f'No free volume suits its claim "{name}".'


def unbound_claims(related: RelatedObjects, pod: Pod) -> Iterator[str]:
    for name in pod.claims:
        claim = find(related.claims, pod.namespace, name)
        if not (claim and claim.bound and not claim.deleted and find(related.volumes, "", claim.volume)):
            yield name


def choices(related: RelatedObjects, consumers: Iterable[tuple[Pod, Node]]) -> list[VolumeChoice]:
    """For each claim that still waits to hear of a node: the smallest volume there, or else a new one."""
    chosen: dict[str, VolumeChoice] = {}
    for pod, node in consumers:
        for name in pod.claims:
            claim = find(related.claims, pod.namespace, name)
            storage_class = claim and _class_awaiting_consumer(related, claim)
            if name in chosen or not claim or not storage_class or claim.selected_node:
                continue
            volumes = _candidates(related, pod.namespace, name, claim)
            if any(each.kept_for and not each.available for each in volumes.values()):
                continue
            taken = {each.volume for each in chosen.values()}
            here = (key for key in volumes.keys() - taken if affinity_allows(volumes[key].node_affinity, node))
            if best := min(here, key=lambda key: (volumes[key].offers.size, key), default=""):
                chosen[name] = VolumeChoice(pod.namespace, name, claim.uid, node.name, best, volumes[best].version)
            elif (allowed := _where_provisioned(related, claim, storage_class)) is None:
                continue
            elif affinity_allows(allowed, node):
                chosen[name] = VolumeChoice(pod.namespace, name, claim.uid, node.name)
    return list(chosen.values())
