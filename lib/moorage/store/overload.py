"""Limits on how many workloads are kept, which bound the memory."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from moorage.model.errors import MoorageError, Reason
from moorage.model.validation import at_most
from moorage.model.workload import WorkloadSpec
from moorage.store.routes import DEFAULT_NAMESPACE, first_queue
from moorage.store.store import Store

MAX_SUBMIT = 1_000
DEFAULT_MAX_WAITING = 500_000
DEFAULT_MAX_WAITING_PER_QUEUE = 200_000
DEFAULT_MAX_FINISHED = 100_000
# Accepted and not yet in the ledger. This is a few seconds of work.
MAX_UNSTORED = 10_000
MAX_RECEIPT_BYTES = 512 << 20
_KEEP_FINISHED_MS = 86_400_000
_BEHIND_RETRY_MS, _FULL_RETRY_MS = 500, 5_000


class SpecIdentity(Protocol):
    """A spec, as a value or still as a message."""

    @property
    def uid(self) -> str: ...
    @property
    def namespace(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def source(self) -> str: ...


def _is_new(store: Store, spec: SpecIdentity) -> bool:
    if spec.uid or spec.source:
        return spec.uid not in store.workloads
    return (spec.namespace or DEFAULT_NAMESPACE, spec.name) not in store.named


def check(store: Store, specs: Sequence[SpecIdentity], arriving: int, unstored: int, idempotency_bytes: int) -> None:
    """`arriving` workloads have yet to reach the core, and `unstored` ones the ledger."""
    limit, waiting = store.catalog.settings.max_waiting or DEFAULT_MAX_WAITING, store.waiting + arriving
    new = sum(_is_new(store, each) for each in specs) if waiting + len(specs) > limit else 0
    if new and waiting + new > limit:
        at_most(new, limit, "workloads", "new workloads")
        message = (
            f"{waiting:,} workloads are waiting, and {new:,} more would pass the limit of {limit:,}. "
            "Try again later, or raise the setting maxWaiting."
        )
        raise MoorageError(Reason.OVERLOADED, message, retry_after_ms=_FULL_RETRY_MS)
    if idempotency_bytes > MAX_RECEIPT_BYTES:
        message = "too many responses are being kept for repeated requests. Try again later, in larger batches."
        raise MoorageError(Reason.OVERLOADED, message, retry_after_ms=_FULL_RETRY_MS)
    if arriving + unstored >= MAX_UNSTORED:
        message = "workloads arrive faster than they can be stored. Try again shortly."
        raise MoorageError(Reason.OVERLOADED, message, retry_after_ms=_BEHIND_RETRY_MS)


def check_queues(store: Store, specs: Sequence[WorkloadSpec]) -> None:
    """Limits each queue, so that a flood in one leaves room under maxWaiting for the others."""
    limit = store.catalog.settings.max_waiting_per_queue or DEFAULT_MAX_WAITING_PER_QUEUE
    if store.waiting + len(specs) <= limit:
        return
    for name, more in Counter(first_queue(each, store.catalog) for each in specs if _is_new(store, each)).items():
        at_most(more, limit, "workloads", f"new workloads in {name}")
        if name in store.tree and (waiting := store.tree[name].usage.pending) + more > limit:
            message = (
                f"{waiting:,} workloads are waiting in {name}, and {more:,} more would pass the limit of {limit:,}. "
                "Try again later, or raise the setting maxWaitingPerQueue."
            )
            raise MoorageError(Reason.OVERLOADED, message, retry_after_ms=_FULL_RETRY_MS)


def forget_surplus(store: Store) -> None:
    """Forgets the oldest finished workloads beyond maxFinished, but none whose end is still in the journal."""
    limit = store.catalog.settings.max_finished or DEFAULT_MAX_FINISHED
    while len(store.forgettable) > limit and (uid := next(iter(store.forgettable))) not in store.journal.workloads:
        store.forget(store.workloads[uid])


def forget_at_ms(store: Store) -> int:
    """For a workload that finishes now."""
    keep_ms = store.catalog.settings.keep_finished_ms
    return store.now_ms + (_KEEP_FINISHED_MS if keep_ms is None else keep_ms) + 1
