"""What the hub knows of one member, and what it has yet to send to it."""

from collections.abc import Mapping

import msgspec

from moorage.model.federation import FederateRequest, FederateResponse, Fence, HeldQuota
from moorage.model.ledger import Sample
from moorage.model.workload import Origin, WorkloadSpec
from moorage.store.remote_usage import RemoteUsage

# A slow member is no longer asked alone. After the timeout, its offer is not waited for.
SLOW_AFTER_MS, OFFER_TIMEOUT_MS = 100, 3_000
UNREACHABLE_AFTER_MS = 5_000


class Member:
    def __init__(self, name: str, address: str, notes: Mapping[str, bytes], now_ms: int) -> None:
        self.name, self.address = name, address
        self.usage = RemoteUsage(f"tally/{name}", notes)
        # The uids of the unfinished workloads that were dispatched to it.
        self.workloads: dict[str, None] = {}
        self.last_response = FederateResponse()
        stored = notes.get(self._local_key)
        # The quota that is held by work that was submitted to it directly.
        self.held_locally = msgspec.msgpack.decode(stored, type=tuple[HeldQuota, ...]) if stored else ()
        # Whether that work has grown past the free quota, and the member has yet to hear so.
        self.exceeded_quota = False
        self.sample: Sample | None = None
        self.complaints: tuple[str, ...] = ()

        self.stream = 0
        self.fence: Fence | None = None
        self.connected = False
        # In sync once it has reported all of its stays on this stream. `reported_uids` collects them until then.
        self.in_sync = False
        self.reported_uids: set[str] = set()
        self.away_since_ms = self.answered_at_ms = now_ms
        self.trouble = "It has not answered yet." if address else "The hub was started without it."
        self.shown_unreachable = False

        # One request is in flight at a time.
        self.pending_request: FederateRequest | None = None
        self.asked_at_ms = self.usage_sent_at_ms = 0
        self.poll_due = False
        self.config_generation = 0
        # What it was last told on this stream.
        self.quota_elsewhere: tuple[HeldQuota, ...] | None = None
        self.extra_limits: tuple[HeldQuota, ...] = ()
        self.stays_to_send: dict[str, None] = {}
        self.stays_to_drop: list[Origin] = []
        self.offers_wanted: dict[str, None] = {}
        # How many of its offers the hub has taken: those to evict or to promise, which count on the same victims or
        # nodes, and those to wait. An offer allows only for the ones taken before it was asked for.
        self.exclusive_offers_taken = self.wait_offers_taken = 0
        self.taken_when_asked = 0, 0
        # Its free GPUs at its last answer, less those of the workloads that it has been asked about or given since.
        self.spare_milli_gpus = 0
        # When it last offered or made a start with no victims. 0 after any other answer.
        self.had_room_at_ms = 0

    @property
    def _local_key(self) -> str:
        return f"local/{self.name}"

    def set_held_locally(self, held: tuple[HeldQuota, ...]) -> tuple[str, bytes | None]:
        """Returns the note to store."""
        self.held_locally = held
        return self._local_key, msgspec.msgpack.encode(held) if held else None

    def may_run(self, spec: WorkloadSpec) -> bool:
        return self.name not in spec.excluded_clusters and (not spec.clusters or self.name in spec.clusters)

    def is_silent(self, now_ms: int, for_ms: int) -> bool:
        if not self.in_sync:
            return not self.address or now_ms >= self.away_since_ms + for_ms
        return self.pending_request is not None and now_ms >= self.asked_at_ms + for_ms

    def timeouts_at_ms(self) -> tuple[int, ...]:
        if not self.in_sync:
            return self.away_since_ms + OFFER_TIMEOUT_MS, self.away_since_ms + UNREACHABLE_AFTER_MS
        return (self.asked_at_ms + SLOW_AFTER_MS, self.asked_at_ms + OFFER_TIMEOUT_MS) if self.pending_request else ()

    def begin_stream(self) -> None:
        self.stream, self.fence, self.quota_elsewhere = self.stream + 1, None, None
        self.connected, self.config_generation, self.usage_sent_at_ms = True, 0, 0
        self.reported_uids, self.stays_to_send, self.stays_to_drop = set(), {}, []

    def end_stream(self, trouble: str) -> None:
        if self.in_sync:
            self.away_since_ms = self.answered_at_ms
        self.connected = self.in_sync = False
        self.pending_request, self.offers_wanted, self.trouble = None, {}, trouble
