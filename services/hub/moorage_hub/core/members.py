"""What the hub knows of one member, and what it has yet to tell it."""

from collections.abc import Mapping

from moorage.model.federation import FederateRequest, FederateResponse
from moorage.model.ledger import Sample
from moorage.model.workload import Origin, WorkloadSpec
from moorage.store.remote_usage import RemoteUsage

# A member that has not answered in this time is not asked first, and after the second it is not waited for.
PROMPT_MS, PATIENCE_MS = 100, 3_000
# It is then shown as unreachable.
CUT_OFF_MS = 5_000


class Member:
    def __init__(self, name: str, address: str, notes: Mapping[str, bytes], now_ms: int) -> None:
        self.name, self.address = name, address
        self.tally = RemoteUsage(f"tally/{name}", notes)
        # The uids of its unfinished workloads.
        self.workloads: dict[str, None] = {}
        # Its last answer, and what comes only with some.
        self.last = FederateResponse()
        self.sample: Sample | None = None
        self.complaints: tuple[str, ...] = ()

        self.stream = 0
        self.connected = False
        # It has told of all its stays on this stream. Until then these are the ones that it has told of.
        self.listed = False
        self.seen: set[str] = set()
        self.away_since_ms = self.heard_at_ms = now_ms
        self.trouble = "It has not answered yet." if address else "The hub was started without it."
        self.shown_unreachable = False

        # The request that it has yet to answer.
        self.request: FederateRequest | None = None
        self.asked_at_ms = self.tallied_at_ms = 0
        self.polled = False
        self.config_edition = 0
        self.unsent: dict[str, None] = {}
        self.undropped: list[Origin] = []
        self.questions: dict[str, None] = {}
        # How many workloads it has been given on an offer to evict or to promise, and how many to wait. An offer
        # knows only of those that it had been given when it was asked.
        self.claims = self.queued = 0
        self.given_when_asked = 0, 0
        # Its free GPUs when it last answered, less those that have been meant for it since.
        self.spare_gpus = 0
        # When it last had room for a workload. 0 if it has had none since.
        self.had_room_at_ms = 0

    def may_run(self, spec: WorkloadSpec) -> bool:
        return self.name not in spec.excluded_clusters and (not spec.clusters or self.name in spec.clusters)

    def is_silent(self, now_ms: int, for_ms: int) -> bool:
        if not self.listed:
            return not self.address or now_ms >= self.away_since_ms + for_ms
        return self.request is not None and now_ms >= self.asked_at_ms + for_ms

    def falls_silent_at_ms(self) -> tuple[int, ...]:
        if not self.listed:
            return self.away_since_ms + PATIENCE_MS, self.away_since_ms + CUT_OFF_MS
        return (self.asked_at_ms + PROMPT_MS, self.asked_at_ms + PATIENCE_MS) if self.request else ()

    def begin_stream(self) -> None:
        self.stream += 1
        self.connected, self.config_edition, self.tallied_at_ms = True, 0, 0
        self.seen, self.unsent, self.undropped = set(), {}, []

    def end_stream(self, trouble: str) -> None:
        if self.listed:
            self.away_since_ms = self.heard_at_ms
        self.connected = self.listed = False
        self.request, self.questions, self.trouble = None, {}, trouble
