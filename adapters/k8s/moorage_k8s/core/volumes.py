"""Where a volume claim lets its pods run, and what a claim that waits for its first consumer must be told."""

from collections.abc import Iterable, Iterator

from moorage.model.fleet import Node
from moorage.model.matching import affinity_allows, selects
from moorage_k8s.core.actions import VolumeChoice
from moorage_k8s.core.affinity import Affinity, either
from moorage_k8s.core.objects import Pod
from moorage_k8s.core.surroundings import Claim, StorageClass, Surroundings, Volume, find


def _suits(volume: Volume, claim: Claim) -> bool:
    offers, asks = volume.offers, claim.asks
    return (
        (offers.storage_class, offers.mode) == (asks.storage_class, asks.mode)
        and offers.size >= asks.size
        and offers.access >= asks.access
        and selects(claim.selector, volume.labels)
    )


def _candidates(around: Surroundings, namespace: str, name: str, claim: Claim) -> dict[str, Volume]:
    """The volumes that exist and could serve a claim: the one that is kept for it, or else those that are free."""
    suitable = {key: each for key, each in around.volumes.get("", {}).items() if _suits(each, claim)}
    kept = {key: each for key, each in suitable.items() if each.kept_for == (namespace, name)}
    return kept or {key: each for key, each in suitable.items() if each.available and not each.kept_for}


def _class_awaiting_consumer(around: Surroundings, claim: Claim) -> StorageClass | None:
    found = find(around.storage_classes, "", claim.asks.storage_class)
    return found if found and found.waits_for_consumer and not claim.volume else None


def reach(around: Surroundings, namespace: str, name: str) -> Affinity | str:
    """The nodes on which the claim can be used, or why there are none yet."""
    claim = find(around.claims, namespace, name)
    if claim is None or claim.deleted:
        return f'Its volume claim "{name}" {"is being deleted" if claim else "does not exist"}.'
    if claim.bound and (volume := find(around.volumes, "", claim.volume)):
        return volume.node_affinity
    storage_class = _class_awaiting_consumer(around, claim)
    if storage_class is None:
        return f'Its volume claim "{name}" is not bound yet.'
    volumes = _candidates(around, namespace, name, claim).values()
    options = [each.node_affinity for each in volumes]
    if storage_class.provisions and not any(each.kept_for for each in volumes):
        options.append(storage_class.node_affinity)
    return either(options) if options else f'No free volume suits its claim "{name}".'


def unbound_claims(around: Surroundings, pod: Pod) -> Iterator[str]:
    for name in pod.claims:
        claim = find(around.claims, pod.namespace, name)
        if not (claim and claim.bound and not claim.deleted and find(around.volumes, "", claim.volume)):
            yield name


def choices(around: Surroundings, consumers: Iterable[tuple[Pod, Node]]) -> list[VolumeChoice]:
    """For each claim that still waits to hear of a node: the smallest volume there, or else a new one."""
    chosen: dict[str, VolumeChoice] = {}
    for pod, node in consumers:
        for name in pod.claims:
            claim = find(around.claims, pod.namespace, name)
            storage_class = claim and _class_awaiting_consumer(around, claim)
            if name in chosen or not claim or not storage_class or claim.selected_node:
                continue
            volumes = _candidates(around, pod.namespace, name, claim)
            if any(each.kept_for and not each.available for each in volumes.values()):
                continue
            taken = {each.volume for each in chosen.values()}
            here = (key for key in volumes.keys() - taken if affinity_allows(volumes[key].node_affinity, node))
            if best := min(here, key=lambda key: (volumes[key].offers.size, key), default=""):
                chosen[name] = VolumeChoice(pod.namespace, name, claim.uid, node.name, best, volumes[best].version)
            elif storage_class.provisions:
                chosen[name] = VolumeChoice(pod.namespace, name, claim.uid, node.name)
    return list(chosen.values())
