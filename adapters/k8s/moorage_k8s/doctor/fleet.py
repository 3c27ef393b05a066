"""Judges a cluster's nodes and flavors: topology labels, accelerators and autoscaling."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from moorage.manifests import keys
from moorage.model.accelerators import Accelerators, shown_gpus
from moorage.model.config import AdmissionCheck, ConfigObject, Flavor, Topology
from moorage.model.fleet import HOSTNAME, Node
from moorage.model.topologies import count_labels, recognised_levels, scheme_of
from moorage_k8s.core.model.devices import DeviceClass
from moorage_k8s.doctor.findings import Finding, ok, problem, some_of, warning

_SOUNDS_LIKE_AN_ACCELERATOR = re.compile(r"[gtnxi]pu|mig-|gaudi|neuron|ascend|accelerator", re.IGNORECASE)


@dataclass
class Fleet:
    # With the devices that they have through DRA.
    nodes: list[Node]
    config: list[ConfigObject]
    accelerators: Accelerators
    device_classes: dict[str, DeviceClass]
    # Its name in a sentence, or empty.
    autoscaler: str

    @property
    def accelerator_nodes(self) -> list[Node]:
        return [each for each in self.nodes if self.accelerators.milli_gpus(each.allocatable)]

    @property
    def flavors(self) -> list[Flavor]:
        return [each for each in self.config if isinstance(each, Flavor)]


def _unlabelled(nodes: list[Node], levels: tuple[str, ...]) -> list[str]:
    return [node.name for node in nodes if not node.labels.keys() >= set(levels)]


def _declared_topologies(fleet: Fleet) -> Iterator[Finding]:
    levels_of = {each.name: each.levels for each in fleet.config if isinstance(each, Topology)}
    for flavor in (each for each in fleet.flavors if each.topology):
        named = f"The flavor {flavor.name} has the Topology {flavor.topology}"
        nodes = [each for each in fleet.accelerator_nodes if each.labels.items() >= flavor.node_labels.items()]
        if flavor.topology not in levels_of:
            yield problem(f"{named}, which does not exist.", "Apply it, or remove the flavor's topologyName.")
        elif lacking := _unlabelled(nodes, levels_of[flavor.topology]):
            advice = f"Give them each of these labels: {', '.join(levels_of[flavor.topology])}."
            yield warning(f"{named}, and a level of it is missing on {some_of(lacking)}.", advice)
        else:
            yield ok(f"{named}, whose labels are on all its {len(nodes):,} accelerator nodes.")


def topology(fleet: Fleet) -> Iterator[Finding]:
    if declared := list(_declared_topologies(fleet)):
        yield from declared
        return
    nodes = fleet.accelerator_nodes or fleet.nodes
    counts = count_labels(nodes)
    levels = tuple(each for each in recognised_levels(counts) if each != HOSTNAME and each in counts)
    if not (scheme := scheme_of(counts)):
        advice = "Run Topograph, or name your own rack labels in a Topology and that in your flavors."
        yield warning("No node has a known topology label, so gangs are packed by node alone.", advice)
    elif lacking := _unlabelled(nodes, levels):
        found = f"A topology label of {scheme.name} is missing on {some_of(lacking)}."
        yield warning(found, f"For gangs that require a domain to use them, give them {', '.join(levels)}.")
    else:
        yield ok(f"The nodes have the labels of {scheme.name}: {', '.join(levels)}.")


def accelerators(fleet: Fleet) -> Iterator[Finding]:
    totals: Counter[str] = Counter()
    for node in fleet.nodes:
        totals.update({name: amount for name, amount in node.allocatable.items() if amount})
    known = fleet.accelerators.among(totals)
    if known:
        amounts = ", ".join(f"{totals[each]:,} {each}" for each in known)
        yield ok(f"The nodes have {amounts}, which count as {shown_gpus(fleet.accelerators.milli_gpus(totals))} GPUs.")
    else:
        advice = "Unless the pools are scaled to zero, install your vendor's device plugin or DRA driver."
        yield warning("No node has an accelerator that Moorage knows.", advice)
    unknown = totals.keys() - {*known, *fleet.accelerators.configured}
    if uncounted := list(filter(_SOUNDS_LIKE_AN_ACCELERATOR.search, unknown)):
        advice = "In `accelerators` of Settings, give each its worth in GPUs, or 0."
        yield warning(f"Time on {some_of(uncounted)} is charged to no budget.", advice)
    if unmapped := [name for name, each in fleet.device_classes.items() if each.needs_a_resource]:
        found = f"Work that claims {some_of(unmapped)} is held, as the DeviceClass stands for no resource."
        yield warning(found, "Map it in `deviceClasses` of Settings.")


def autoscaling(fleet: Fleet) -> Iterator[Finding]:
    autoscaled = [each.name for each in fleet.flavors if each.autoscaled]
    ordered = [each.name for each in fleet.flavors if each.provisioning_class]
    ordered += [each.name for each in fleet.config if isinstance(each, AdmissionCheck) and each.provisioner]
    growing = some_of(autoscaled + ordered)
    if fleet.autoscaler and growing:
        yield ok(f"The cluster has {fleet.autoscaler}, and these ask it for nodes: {growing}.")
    elif fleet.autoscaler:
        found = f"The cluster has {fleet.autoscaler}, but no flavor asks it for nodes."
        yield warning(found, f'Annotate the ResourceFlavor of each pool that can grow with {keys.AUTOSCALED}: "true".')
    elif growing:
        advice = "If there is none, remove that setting, or work will hold quota while it waits for nodes."
        yield warning(f"These ask for nodes, but no autoscaler was found: {growing}.", advice)
    else:
        yield ok("No autoscaler was found, and no flavor needs one.")
