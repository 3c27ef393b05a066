"""The fields of a pod's JSON that are read at every change. The decoder skips the rest, which is most of it."""

import msgspec
from msgspec import Raw

NULL = Raw(b"null")


class _Json(msgspec.Struct, frozen=True, rename="camel", gc=False):
    pass


class OwnerReference(_Json, frozen=True):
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
    owner_references: tuple[OwnerReference, ...] = ()
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int = 0


class Container(_Json, frozen=True):
    name: str = ""
    resources: Raw = NULL
    ports: Raw = NULL
    restart_policy: str | None = None


class Named(_Json, frozen=True):
    name: str = ""


class DeviceClaim(_Json, frozen=True):
    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class ClaimRef(_Json, frozen=True):
    claim_name: str = ""


class Volume(_Json, frozen=True):
    name: str = ""
    persistent_volume_claim: ClaimRef | None = None
    ephemeral: Named | None = None
    aws_elastic_block_store: Raw = NULL
    gce_persistent_disk: Raw = NULL
    iscsi: Raw = NULL
    rbd: Raw = NULL

    @property
    def is_inline_disk(self) -> bool:
        return not (self.aws_elastic_block_store is self.gce_persistent_disk is self.iscsi is self.rbd is NULL)


class Spec(_Json, frozen=True):
    node_name: str = ""
    scheduler_name: str = ""
    scheduling_gates: tuple[Named, ...] = ()
    resource_claims: tuple[DeviceClaim, ...] = ()
    volumes: tuple[Volume, ...] = ()
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    host_network: bool = False
    resources: Raw = NULL
    overhead: Raw = NULL
    node_selector: Raw = NULL
    affinity: Raw = NULL
    tolerations: Raw = NULL
    topology_spread_constraints: Raw = NULL


class Condition(_Json, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""


class Terminated(_Json, frozen=True):
    finished_at: str | None = None
    exit_code: int = 0
    reason: str = ""


class _Waiting(_Json, frozen=True):
    reason: str = ""


class _State(_Json, frozen=True):
    terminated: Terminated = Terminated()
    waiting: _Waiting = _Waiting()


class ContainerStatus(_Json, frozen=True):
    name: str = ""
    resources: Raw = NULL
    state: _State = _State()
    last_state: _State = _State()


class Status(_Json, frozen=True):
    phase: str = ""
    reason: str = ""
    message: str = ""
    nominated_node_name: str = ""
    start_time: str | None = None
    conditions: tuple[Condition, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[DeviceClaim, ...] = ()


class PodJson(_Json, frozen=True):
    metadata: Metadata = Metadata()
    spec: Spec = Spec()
    status: Status = Status()


decode = msgspec.json.Decoder(PodJson).decode
