"""What one pod takes from its node, counted as the kubelet counts it."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from hashlib import blake2b

from moorage.manifests.parsing.fields import Field, Json
from moorage.manifests.parsing.quantities import resources
from moorage.model.matching import SIDE_A, TOKEN
from moorage.model.value import Resources, fingerprint

_EVERY_ADDRESS = ("", "0.0.0.0")
# The kinds of inline volume that two pods of a node cannot both write to, and the fields that name the disk.
_EXCLUSIVE_DISKS = {
    "awsElasticBlockStore": ("volumeID",),
    "gcePersistentDisk": ("pdName",),
    "iscsi": ("iqn",),
    "rbd": ("pool", "image"),
}


def _is_sidecar(container: Field) -> bool:
    return container["restartPolicy"].text() == "Always"


def _container_requests(container: Field, defaults: Resources) -> Counter[str]:
    """A limit stands in for a missing request."""
    return Counter(
        defaults | resources(container["resources"]["limits"]) | resources(container["resources"]["requests"])
    )


def requests_from(spec: Field, defaults: Resources | None = None) -> Resources:
    """`defaults` are what a container gets where it has neither a request nor a limit."""
    size_of = partial(_container_requests, defaults=defaults or {})
    sidecars: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in spec["initContainers"].items():
        if _is_sidecar(container):
            sidecars += size_of(container)
        else:
            peak |= sidecars + size_of(container)
    peak |= sum(map(size_of, spec["containers"].required().items()), sidecars)
    # The pod's own request replaces the containers'. Its own limit counts only where they ask for nothing.
    whole = resources(spec["resources"]["limits"]) | dict(peak) | resources(spec["resources"]["requests"])
    return dict(sorted((Counter(whole) + Counter(resources(spec["overhead"]))).items()))


def _host_port(port: Field, host_network: bool) -> str:
    number = port["hostPort"].integer(most=65535) or (port["containerPort"].integer(most=65535) if host_network else 0)
    if not number:
        return ""
    protocol, address = port["protocol"].choice("TCP", "UDP", "SCTP") or "TCP", port["hostIP"].text()
    return f"{protocol}/{number}" if address in _EVERY_ADDRESS else f"{protocol}/{number}/{address}"


def _disk_tokens(spec: Field) -> Iterator[str]:
    """Pods that only read a disk may share it, unless it is an EBS volume."""
    for volume in spec["volumes"].items():
        for kind, disk in volume.entries().items():
            if kind not in _EXCLUSIVE_DISKS or not disk.given:
                continue
            identity = [disk[field].text("rbd" if field == "pool" else "") for field in _EXCLUSIVE_DISKS[kind]]
            token = f"{TOKEN}{kind}-{blake2b(fingerprint(identity), digest_size=8).hexdigest()}"
            yield token + SIDE_A if disk["readOnly"].flag() and kind != "awsElasticBlockStore" else token


def ports_from(spec: Field) -> tuple[str, ...]:
    """Its host ports, and a token for each disk that it cannot share."""
    lasting = [*filter(_is_sidecar, spec["initContainers"].items()), *spec["containers"].items()]
    ports = {_host_port(port, spec["hostNetwork"].flag()) for each in lasting for port in each["ports"].items()}
    return tuple(sorted(ports.union(_disk_tokens(spec)) - {""}))


def never_preempts(policy: Field) -> bool:
    return policy.choice("PreemptLowerPriority", "Never") == "Never"


def pod_requests(spec: Json, defaults: Resources | None = None) -> Resources:
    return requests_from(Field(spec, steps=("spec",)), defaults)
