"""What passes between a hub and its member clusters, and what the hub tells of them."""

from enum import IntEnum

from moorage.model.config import Config
from moorage.model.ledger import HistoryEntry, Sample
from moorage.model.value import Value
from moorage.model.workload import Interval, Origin, StartForecast, Wait, Wish, WorkloadSpec, WorkloadStatus

# The source of a Job in a management cluster, and its managedBy. It reaches a member as a copy, through that
# member's own adapter.
COPIED = "moorage.dev/hub"
# Who a member says has held or released a workload, when its hub passed that on.
BY_HUB = "the hub"
# The widest level of a hub's map.
CLUSTER_LEVEL = "moorage.dev/cluster"


class ClusterStatus(Value, frozen=True):
    name: str = ""
    address: str = ""
    unreachable_since_ms: int = 0
    trouble: str = ""
    lost: bool = False
    nodes: int = 0
    gpus: int = 0
    free_gpus: int = 0
    pending: int = 0
    admitted: int = 0
    complaints: tuple[str, ...] = ()
    milli_gpus: int = 0
    free_milli_gpus: int = 0


class DeclareLostRequest(Value, frozen=True):
    request_id: str = ""
    cluster: str = ""


class DeclareLostResponse(Value, frozen=True):
    workloads: int = 0


class Fence(Value, frozen=True):
    hub: str = ""
    term: int = 0
    stream: int = 0


class Stay(Value, frozen=True):
    spec: WorkloadSpec = WorkloadSpec()
    visit: int = 0
    wish: Wish = Wish.UNSPECIFIED
    edition: int = 0
    attempt: int = 0
    preemptions: int = 0
    executed_ms: int = 0


class Tally(Value, frozen=True):
    gpu_ms: dict[str, float] = {}
    gpus: dict[str, float] = {}


class HeldQuota(Value, frozen=True):
    queue: str = ""
    flavor: str = ""
    resource: str = ""
    amount: int = 0
    extra: int = 0


class WantedQuota(Value, frozen=True):
    demand: tuple[HeldQuota, ...] = ()
    workloads: int = 0


class QuotaElsewhere(Value, frozen=True):
    held: tuple[HeldQuota, ...] = ()
    exceeded: bool = False
    extra_limits: tuple[HeldQuota, ...] = ()


class FederateRequest(Value, frozen=True):
    fence: Fence = Fence()
    name: str = ""
    names: tuple[str, ...] = ()
    config: Config | None = None
    elsewhere: Tally | None = None
    dropped: tuple[Origin, ...] = ()
    stays: tuple[Stay, ...] = ()
    questions: tuple[Stay, ...] = ()
    candidates: tuple[Stay, ...] = ()
    quota_elsewhere: QuotaElsewhere | None = None
    forecasts_wanted: tuple[str, ...] = ()


class StayNews(Value, frozen=True):
    origin: Origin = Origin()
    edition: int = 0
    uid: str = ""
    status: WorkloadStatus | None = None
    withdrawn: bool = False


class Prospect(IntEnum):
    UNSPECIFIED = 0
    STARTS = 1
    EVICTS = 2
    PROMISES = 3
    WAITS = 4
    REFUSES = 5


class Offer(Value, frozen=True):
    uid: str = ""
    prospect: Prospect = Prospect.UNSPECIFIED
    tier: int = 0
    lost_gpu_seconds: int = 0
    promised_at_ms: int = 0
    waiting: int = 0
    wait: Wait | None = None
    forecast: StartForecast | None = None


class StayForecast(Value, frozen=True):
    origin: Origin = Origin()
    forecast: StartForecast | None = None


class FederateResponse(Value, frozen=True):
    nudge: bool = False
    later_term: int = 0
    news: tuple[StayNews, ...] = ()
    more: bool = False
    offers: tuple[Offer, ...] = ()
    tally: Tally | None = None
    nodes: int = 0
    gpus: int = 0
    free_gpus: int = 0
    changes: int = 0
    complaints: tuple[str, ...] = ()
    sample: Sample | None = None
    revision: int = 0
    milli_gpus: int = 0
    free_milli_gpus: int = 0
    held_locally: tuple[HeldQuota, ...] = ()
    wanted: tuple[WantedQuota, ...] = ()
    forecasts: tuple[StayForecast, ...] = ()


class RecountResponse(Value, frozen=True):
    entries: tuple[HistoryEntry, ...] = ()
    intervals: tuple[Interval, ...] = ()
    sequence: int = 0
    more: bool = False
    unowned_since_ms: int = 0
