"""What one pod takes from its node, counted as the kubelet counts it."""

from collections import Counter
from functools import partial

from moorage.manifests.fields import Field, Json
from moorage.manifests.quantities import resources
from moorage.model.value import Resources

_EVERY_ADDRESS = ("", "0.0.0.0")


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


def ports_from(spec: Field) -> tuple[str, ...]:
    lasting = [*filter(_is_sidecar, spec["initContainers"].items()), *spec["containers"].items()]
    ports = {_host_port(port, spec["hostNetwork"].flag()) for each in lasting for port in each["ports"].items()}
    return tuple(sorted(ports - {""}))


def never_preempts(policy: Field) -> bool:
    return policy.choice("PreemptLowerPriority", "Never") == "Never"


def pod_requests(spec: Json, defaults: Resources | None = None) -> Resources:
    return requests_from(Field(spec, steps=("spec",)), defaults)


def host_ports(spec: Json) -> tuple[str, ...]:
    return ports_from(Field(spec, steps=("spec",)))
