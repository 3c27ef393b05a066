"""The fields of a pod's JSON that are read at every change. The decoder skips the rest, which is most of it."""

import msgspec
from msgspec import Raw

NULL = Raw(b"null")


class _Json(msgspec.Struct, frozen=True, rename="camel", gc=False):
    pass


class Owner(_Json, frozen=True):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Metadata(_Json, frozen=True):
    uid: str = ""
    namespace: str = ""
    name: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()
    deletion_timestamp: str | None = None


class Container(_Json, frozen=True):
    name: str = ""
    resources: Raw = NULL
    ports: Raw = NULL
    restart_policy: str | None = None


class Named(_Json, frozen=True):
    name: str = ""


class ClaimRef(_Json, frozen=True):
    claim_name: str = ""


class Volume(_Json, frozen=True):
    name: str = ""
    persistent_volume_claim: ClaimRef | None = None
    ephemeral: Named | None = None


class Spec(_Json, frozen=True):
    node_name: str = ""
    scheduler_name: str = ""
    scheduling_gates: tuple[Named, ...] = ()
    resource_claims: tuple[Named, ...] = ()
    volumes: tuple[Volume, ...] = ()
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    host_network: bool = False
    resources: Raw = NULL
    overhead: Raw = NULL
    node_selector: Raw = NULL
    affinity: Raw = NULL
    tolerations: Raw = NULL


class Condition(_Json, frozen=True):
    type: str = ""
    status: str = ""


class _Terminated(_Json, frozen=True):
    finished_at: str | None = None


class _State(_Json, frozen=True):
    terminated: _Terminated = _Terminated()


class ContainerStatus(_Json, frozen=True):
    name: str = ""
    resources: Raw = NULL
    state: _State = _State()


class Status(_Json, frozen=True):
    phase: str = ""
    start_time: str | None = None
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()


class PodJson(_Json, frozen=True):
    metadata: Metadata = Metadata()
    spec: Spec = Spec()
    status: Status = Status()


decode = msgspec.json.Decoder(PodJson).decode
