"""What members and managers may change. Which calls a role may make at all is settled before a request gets here."""

from collections.abc import Iterable, Set
from math import isclose
from typing import NamedTuple, TypeVar

from moorage.model.access import Caller, Role
from moorage.model.admission import (
    ApplyRequest,
    CancelRequest,
    HoldRequest,
    ObservationKind,
    ReleaseRequest,
    ReportRequest,
    SubmitRequest,
    WorkloadRef,
)
from moorage.model.config import KINDS, BudgetChange, ref_of
from moorage.model.errors import MoorageError, Reason
from moorage.model.validation import about
from moorage.model.value import replace
from moorage.model.workload import Wait, Workload, WorkloadSpec
from moorage.store.queue_tree import Branch, grow
from moorage.store.routes import itinerary
from moorage.store.store import DEFAULT_NAMESPACE, Books, title

Request = SubmitRequest | ApplyRequest | ReportRequest | CancelRequest | HoldRequest | ReleaseRequest
R = TypeVar("R", bound=Request)

# With these, a workload could keep its GPUs after it was told to go, grow out of turn, or use up another's quota.
_FOR_SCHEDULERS = ("source", "disruption_budgets", "injected", "namespace_quotas")


class Signed(NamedTuple):
    caller: Caller
    request: Request


def _as_own(caller: Caller, spec: WorkloadSpec) -> WorkloadSpec:
    if caller.role >= Role.ADMIN:
        return spec if spec.submitter else replace(spec, submitter=caller.name)
    # An earlier time of creation would pass others in line.
    return replace(spec, submitter=caller.name, created_at_ms=0)


def stamped(caller: Caller, request: R) -> R:
    """The request in the caller's own name, whatever it says."""
    if caller.role is Role.SERVICE or not isinstance(request, SubmitRequest | ApplyRequest):
        return request
    fields: dict[str, object] = {"workloads": tuple(_as_own(caller, spec) for spec in request.workloads)}
    if isinstance(request, ApplyRequest):
        fields["config"] = replace(
            request.config,
            budget_changes=tuple(replace(each, by=caller.name) for each in request.config.budget_changes),
            drains=tuple(replace(each, by=caller.name) for each in request.config.drains),
            brakes=tuple(replace(each, by=caller.name) for each in request.config.brakes),
        )
    return replace(request, **fields)


def _refusal(caller: Caller, what: str) -> MoorageError:
    return MoorageError(Reason.FORBIDDEN, f'"{caller.name}" may not {what}')


def _managed(caller: Caller, path: Iterable[Branch]) -> list[Branch]:
    return [each for each in path if caller.role is Role.MANAGER and caller.is_among(each.queue.managers)]


def _check_spec(books: Books, caller: Caller, spec: WorkloadSpec) -> None:
    for field in _FOR_SCHEDULERS:
        if getattr(spec, field):
            raise _refusal(caller, f"set {field}, which is for schedulers. Leave it out.")
    if (known := books.same_workload(spec)) and known.spec.submitter != caller.name:
        raise _refusal(caller, f"change {title(known)}, which is somebody else's. Choose another name.")
    namesakes = books.named.get((spec.namespace or DEFAULT_NAMESPACE, spec.name), ())
    for other in (books.workloads[uid] for uid in namesakes[-1:]):
        if other.spec.submitter != caller.name and not other.status.state.finished:
            raise _refusal(caller, f"use the name {title(other)}, which is somebody else's. Choose another.")
    _check_membership(books, caller, spec)


def _check_membership(books: Books, caller: Caller, spec: WorkloadSpec) -> None:
    route = itinerary(replace(spec, namespace=spec.namespace or DEFAULT_NAMESPACE), books.catalog)
    if isinstance(route, Wait):
        raise _refusal(caller, f"submit this. {route.message}")
    for name in route.queues:
        if name not in books.tree:
            raise _refusal(caller, f"submit to {name}, which does not exist. `moorage get queues` lists all.")
        if not any(caller.is_among(each.queue.members + each.queue.managers) for each in books.tree[name].path):
            raise _refusal(caller, f"submit to {name}. Ask an admin to add you to its members.")


def _check_control(books: Books, caller: Caller, workload: Workload) -> None:
    branch = books.tree.get(workload.status.queue)
    if workload.spec.submitter != caller.name and not (branch and _managed(caller, branch.path)):
        raise _refusal(caller, f"change {title(workload)}. Its submitter and its queue's managers may.")


def _same_outside(tops: Set[Branch], before: dict[str, Branch], after: dict[str, Branch]) -> bool:
    """Whether each of `tops` has the share that it had, and every queue that is not below one is as it was."""
    return all(old.sliced == after[name].sliced for name, old in before.items()) and all(
        isclose(old.fraction, after[name].fraction) and (old in tops or old.funded == after[name].funded)
        for name, old in before.items()
        if tops.isdisjoint(old.path[1:])
    )


def _has_lasting_share(books: Books, top: Branch) -> bool:
    """Whether a budget at or below it has no end. Otherwise a manager's could keep up a share that was to end."""
    changes = books.catalog.budget_changes
    return any(
        change.budget if (change := changes.get(each.name)) and not change.expires_at_ms else each.queue.budget
        for each in top.lines()
        if each is not each.holder
    )


def _check_budgets(books: Books, caller: Caller, request: ApplyRequest) -> None:
    refs = [*map(ref_of, request.config.objects()), *request.removed_config]
    about_nodes = request.nodes or request.removed_nodes or request.unquarantined_nodes
    if about_nodes or any(ref.kind != KINDS[BudgetChange] for ref in refs):
        raise _refusal(caller, "change queues, nodes, brakes or settings. Ask an admin.")
    tops = set()
    for ref in refs:
        branch = books.tree.get(ref.name)
        if not (branch and (managed := _managed(caller, branch.path[1:]))):
            raise _refusal(caller, f"change the budget of {ref.name}. A manager of a queue above it may.")
        tops.add(managed[-1] if managed[-1].holder is branch.holder else branch.holder or branch)
    # The first budget in a subtree also gives the subtree itself a share, and the last takes that away.
    if tops and not (
        all(_has_lasting_share(books, top) for top in tops)
        and _same_outside(tops, books.tree, grow(books.catalog.after(request.config, request.removed_config)))
    ):
        names = " and ".join(sorted(each.name for each in tops))
        raise _refusal(
            caller, f"change the share of {names} itself, as this would. Ask an admin for a budget that has no end."
        )


def check(books: Books, caller: Caller, request: Request) -> None:
    """Refuses the whole request if any part of it is not the caller's to ask for."""
    if caller.role >= Role.ADMIN:
        return
    if isinstance(request, ApplyRequest):
        _check_budgets(books, caller, request)
    match request:
        case SubmitRequest() | ApplyRequest():
            for spec in request.workloads:
                with about(spec.uid or spec.name):
                    _check_spec(books, caller, spec)
        case ReportRequest():
            for seen in request.observations:
                # Any other could end a charge while the pods run on.
                if seen.kind is not ObservationKind.CHECKPOINTED:
                    raise _refusal(caller, "report anything but a checkpoint.")
                _check_control(books, caller, books.find(WorkloadRef(seen.uid)))
        case _:
            workload = books.find(request.workload)
            _check_control(books, caller, workload)
            if isinstance(request, ReleaseRequest) and not workload.spec.source:
                _check_membership(books, caller, workload.spec)
