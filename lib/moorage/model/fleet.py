"""Nodes, and the pods that ask for them."""

from moorage.model.value import Resources, Value

GPU = "nvidia.com/gpu"
PODS = "pods"
DEFAULT_POD_SLOTS = 110
# With a CSI driver's name after it, the resource that counts that driver's attached volumes.
ATTACHED_VOLUMES = "attachable-volumes-csi-"
NO_ATTACH_LIMIT = 1 << 30
# With a DeviceClass's name after it, the resource that counts the devices of a class which stands for no other.
DEVICE_CLASS_RESOURCE = "deviceclass.resource.kubernetes.io/"
# These start the labels that the adapter gives a node for its DRA devices. No such label is in the cluster.
DEVICES_LABEL = "devices.moorage.dev/"
SELECTED_DEVICES_LABEL = f"selected.{DEVICES_LABEL}"

BLOCK = "cloud.google.com/gce-topology-block"
SUBBLOCK = "cloud.google.com/gce-topology-subblock"
HOST = "cloud.google.com/gce-topology-host"
HOSTNAME = "kubernetes.io/hostname"
ZONE = "topology.kubernetes.io/zone"
DEFAULT_LEVELS = (BLOCK, SUBBLOCK, HOST, HOSTNAME)
SHORT_LEVELS = {"block": BLOCK, "subblock": SUBBLOCK, "host": HOST, "hostname": HOSTNAME}


def level_name(label: str) -> str:
    """What a person calls the topology level that has this label key."""
    return label.rpartition("/")[2].removeprefix("gce-topology-")


def labels_needed_for(level: str, levels: tuple[str, ...]) -> tuple[str, ...]:
    """Those that say which domain of this level a node is in. A node needs no wider label to be itself."""
    return (HOSTNAME,) if level == HOSTNAME else levels[: levels.index(level) + 1]


class Taint(Value, frozen=True):
    key: str = ""
    value: str = ""
    effect: str = ""


class Toleration(Value, frozen=True):
    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""
    seconds: int | None = None


class Requirement(Value, frozen=True):
    key: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()


class Selector(Value, frozen=True):
    requirements: tuple[Requirement, ...] = ()


class Node(Value, frozen=True):
    name: str = ""
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    allocatable: Resources = {}
    cordoned: bool = False
    not_ready: bool = False
    unmanaged: Resources = {}
    unmanaged_ports: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()

    def capacity(self, resource: str) -> int:
        if (amount := self.allocatable.get(resource)) is not None:
            return amount
        if resource == PODS:
            return DEFAULT_POD_SLOTS
        return NO_ATTACH_LIMIT if resource.startswith(ATTACHED_VOLUMES) else 0


class Slice(Value, frozen=True):
    level: str = ""
    size: int = 0


class TopologyRequest(Value, frozen=True):
    required: str = ""
    preferred: str = ""
    slices: tuple[Slice, ...] = ()
    group: str = ""
    exclusive: tuple[str, ...] = ()

    def named_levels(self) -> list[str]:
        return [level for level in (self.required, self.preferred, *(s.level for s in self.slices)) if level]


class Preference(Value, frozen=True):
    weight: int = 0
    nodes: Selector | None = None
    spread_key: str = ""
    spread_group: str = ""
    token: str = ""


class PodSet(Value, frozen=True):
    name: str = ""
    count: int = 0
    requests: Resources = {}
    node_selector: dict[str, str] = {}
    node_affinity: tuple[Selector, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    topology: TopologyRequest = TopologyRequest()
    one_per: tuple[str, ...] = ()
    host_ports: tuple[str, ...] = ()
    preferences: tuple[Preference, ...] = ()
    min_count: int = 0

    def footprint(self) -> Resources:
        """What one pod takes from its node: its requests above zero, and a pod slot."""
        asked = self.requests if all(self.requests.values()) else {r: n for r, n in self.requests.items() if n}
        return asked | {PODS: 1}


class Ranks(Value, frozen=True):
    nodes: tuple[str, ...] = ()
