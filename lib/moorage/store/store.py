"""What a writer of a ledger knows of configuration and workloads, and how it finds a workload."""

from collections import OrderedDict
from hashlib import blake2b
from uuid import UUID

from moorage.model.admission import WorkloadRef
from moorage.model.config import ref_of
from moorage.model.errors import MoorageError, Reason
from moorage.model.ledger import Record
from moorage.model.validation import about, check_workload, require
from moorage.model.value import fingerprint, replace
from moorage.model.workload import Workload, WorkloadSpec, WorkloadState, WorkloadStatus
from moorage.store.catalog import Catalog
from moorage.store.journal import Journal
from moorage.store.queue_tree import QueueNode
from moorage.store.routes import DEFAULT_NAMESPACE

REVISION_NOTE = "revision"
# The revision of the latest workload to be forgotten. A watcher that is further back may have missed its end.
_FORGOTTEN_NOTE = "forgotten"
# Only a hub's ledger has it.
HUB_NOTE = "hub"
# Clocks that differ by more than this are not just out of step: one of them is wrong.
MOST_SKEW_MS = 3_600_000


def title(workload: Workload) -> str:
    return f"{workload.spec.namespace}/{workload.spec.name}"


def full_name(spec: WorkloadSpec) -> tuple[str, str]:
    return spec.namespace or DEFAULT_NAMESPACE, spec.name


def _waits(status: WorkloadStatus) -> bool:
    """For a start, or once it has been ended here, for its source to say that it is gone."""
    return status.state is WorkloadState.PENDING or (status.state.finished and not status.forget_at_ms)


class Store:
    def __init__(self, now_ms: int) -> None:
        self.now_ms = now_ms
        self.journal = Journal()
        self.catalog = Catalog()
        self.tree: dict[str, QueueNode] = {}
        self.workloads: dict[str, Workload] = {}
        # The uids that have each (namespace, name), oldest first.
        self.named: dict[tuple[str, str], list[str]] = {}
        # How many wait, and the finished ones that nobody needs any more, oldest first.
        self.waiting = 0
        self.forgettable: OrderedDict[str, None] = OrderedDict()
        self.notes: dict[str, bytes] = {}
        self.revision = 0

    def _load(self, record: Record) -> None:
        for item in record.config.objects():
            self.catalog.set(ref_of(item), item)
        self.workloads |= {workload.spec.uid: workload for workload in record.workloads}
        self.notes |= {note.key: note.value for note in record.notes}

    def _index_loaded(self) -> list[Workload]:
        """Returns the workloads in the order of their arrival."""
        self.revision = int(self.notes.get(REVISION_NOTE, b"0"))
        loaded = sorted(self.workloads.values(), key=lambda each: each.status.arrival)
        for workload in loaded:
            self._index(workload, None)
        self.forgettable = OrderedDict.fromkeys(
            sorted(self.forgettable, key=lambda uid: self.workloads[uid].status.revision)
        )
        return loaded

    def _index(self, workload: Workload, before: Workload | None) -> None:
        if before is None:
            self.named.setdefault(full_name(workload.spec), []).append(workload.spec.uid)
        self.waiting += _waits(workload.status) - bool(before and _waits(before.status))
        if workload.status.forget_at_ms:
            self.forgettable[workload.spec.uid] = None

    def _with_milli_gpus(self, workload: Workload, before: Workload | None = None) -> Workload:
        """Brings what it asks for up to date. `before` is as it was stored under the present list of accelerators."""
        spec, status = workload.spec, workload.status
        if before and before.spec.pod_sets is spec.pod_sets:
            asked = before.status.milli_gpus
        else:
            asked = self.catalog.accelerators.of_gang(spec.pod_sets)
        return workload if asked == status.milli_gpus else Workload(spec, replace(status, milli_gpus=asked))

    def _stamp(self, workload: Workload) -> Workload:
        """Stores it under the next revision."""
        self.revision += 1
        workload = replace(workload, status=replace(workload.status, revision=self.revision))
        self.workloads[workload.spec.uid] = self.journal.workloads[workload.spec.uid] = workload
        return workload

    def take_journal(self) -> Journal:
        journal, self.journal = self.journal, Journal()
        if journal.workloads:
            journal.note(REVISION_NOTE, b"%d" % self.revision)
        return journal

    def set_note(self, key: str, value: bytes | None) -> None:
        if self.notes.get(key) == value:
            return
        if value is None:
            del self.notes[key]
        else:
            self.notes[key] = value
        self.journal.note(key, value)

    def forget(self, workload: Workload) -> None:
        """Drops a finished workload. Its history and usage stay in the ledger."""
        uid, name = workload.spec.uid, full_name(workload.spec)
        del self.workloads[uid]
        self.forgettable.pop(uid, None)
        self.waiting -= _waits(workload.status)
        self.journal.workloads[uid] = None
        self.named[name].remove(uid)
        if not self.named[name]:
            del self.named[name]
        self.set_note(_FORGOTTEN_NOTE, b"%d" % max(self.forgotten, workload.status.revision))

    @property
    def forgotten(self) -> int:
        return int(self.notes.get(_FORGOTTEN_NOTE, b"0"))

    def find(self, ref: WorkloadRef) -> Workload:
        namespace = ref.namespace or DEFAULT_NAMESPACE
        # Each of these is one look-up, so that a reader may ask while a step is under way.
        uid = ref.uid or "".join(self.named.get((namespace, ref.name), ())[-1:])
        if (workload := self.workloads.get(uid)) is None:
            what = f'the uid "{ref.uid}"' if ref.uid else f'the name "{ref.name}" in namespace "{namespace}"'
            raise MoorageError(Reason.NOT_FOUND, f"no workload has {what}.")
        return workload

    def same_workload(self, spec: WorkloadSpec) -> Workload | None:
        if spec.uid or spec.source:
            return self.workloads.get(spec.uid)
        namesakes = (self.workloads[uid] for uid in reversed(self.named.get(full_name(spec), ())))
        return next((each for each in namesakes if not each.spec.source and not each.status.state.finished), None)

    def check(self, spec: WorkloadSpec) -> None:
        """Raises unless the spec can be a new workload, or a change to the one that it names."""
        check_workload(spec)
        known = self.same_workload(spec)
        if known is None:
            return
        with about(spec.uid or spec.name):
            if known.spec.source != spec.source:
                message = f'this uid has the source "{known.spec.source}". Change the workload there.'
                raise MoorageError(Reason.OWNED_BY_SOURCE, message, field="source")
            require(full_name(known.spec) == full_name(spec), "uid", f"already belongs to {title(known)}.")

    def check_from_client(self, spec: WorkloadSpec) -> None:
        self.check(spec)
        with about(spec.uid or spec.name):
            require(not spec.origin, "origin", "is set by a hub alone. Leave it out, and its annotation too.")
            if (known := self.same_workload(spec)) and known.spec.origin:
                raise MoorageError(Reason.OWNED_BY_SOURCE, "this workload is the hub's. Change it there.")

    def completed(self, spec: WorkloadSpec) -> tuple[WorkloadSpec, Workload | None]:
        """The spec with all that a submitter may leave out, and the workload that it changes."""
        if known := self.same_workload(spec):
            old = known.spec
            return replace(spec, uid=old.uid, namespace=old.namespace, created_at_ms=old.created_at_ms), known
        uid = spec.uid or new_uid(self.now_ms, self.revision + 1, full_name(spec))
        namespace, created_at_ms = spec.namespace or DEFAULT_NAMESPACE, spec.created_at_ms or self.now_ms
        return replace(spec, uid=uid, namespace=namespace, created_at_ms=created_at_ms), None

    def newcomer(self, spec: WorkloadSpec) -> Workload:
        status = WorkloadStatus(WorkloadState.PENDING, submitted_at_ms=self.now_ms, arrival=self.revision + 1)
        return Workload(spec, status)


def new_uid(*facts: object) -> str:
    return str(UUID(bytes=blake2b(fingerprint(facts), digest_size=16).digest(), version=4))
