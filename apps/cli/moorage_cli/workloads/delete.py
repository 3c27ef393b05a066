"""`moorage delete`: cancels workloads, and removes nodes and configuration, by name or by their files."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple, TypeVar

import typer

from moorage.model.config import ObjectRef, Queue, ref_of
from moorage.model.errors import MoorageError, Reason
from moorage.model.quantities import counted
from moorage.model.validation import require
from moorage.model.workload import Workload
from moorage_cli.common import kinds, options
from moorage_cli.common.connecting import connect
from moorage_cli.common.naming import InNamespace, find, find_booking, find_queue, no_such_node, title
from moorage_cli.common.terminal import plain, warn
from moorage_cli.fleet.book import AT_A_HUB
from moorage_cli.workloads.apply import title_of

if TYPE_CHECKING:
    from moorage.client import Client

T = TypeVar("T")
F = TypeVar("F")


class _Targets(NamedTuple):
    workloads: Sequence[Workload] = ()
    nodes: Sequence[str] = ()
    # By their titles.
    config: dict[str, ObjectRef] = {}


def _found(asked: Iterable[T], look_up: Callable[[T], F], lenient: bool) -> list[F]:
    found = []
    for each in asked:
        try:
            found.append(look_up(each))
        except MoorageError as error:
            if error.reason != Reason.NOT_FOUND or not lenient:
                raise
    return found


def _nodes(client: "Client", names: Sequence[str], lenient: bool) -> list[str]:
    known = {each.node.name for each in client.nodes()} if names else set()

    def look_up(name: str) -> str:
        if name not in known:
            raise no_such_node(name)
        return name

    return _found(dict.fromkeys(names), look_up, lenient)


def _named(client: "Client", kind: str, names: Sequence[str], namespace: str, lenient: bool) -> _Targets:
    if kind == "workloads":
        return _Targets(workloads=_found(names, lambda name: find(client, name, namespace), lenient))
    if kind == "nodes":
        return _Targets(nodes=_nodes(client, names, lenient))
    if kind == "bookings":
        require(not client.clusters(), "--server", AT_A_HUB)
        bookings = client.bookings()
        booked = _found(names, lambda name: find_booking(bookings, name).booking, lenient)
        return _Targets(config={title_of(each): ref_of(each) for each in booked})
    queues = client.queues()
    found = _found(names, lambda name: find_queue(queues, name).queue, lenient)
    return _Targets(config={each.name: ref_of(each) for each in found})


def _in_files(client: "Client", files: Sequence[Path], lenient: bool) -> _Targets:
    from moorage.manifests.files import read_files

    bundle, queues = read_files(files), client.queues()
    for root in bundle.unnamed:
        raise root.error("has only a generateName, which names no workload. Delete its workloads by their names.")
    there = {
        each.queue.name for each in _found(bundle.config.queues, lambda queue: find_queue(queues, queue.name), lenient)
    }
    config = [each for each in bundle.config.objects() if not isinstance(each, Queue) or each.name in there]
    return _Targets(
        _found(bundle.workloads, lambda spec: find(client, spec.name, spec.namespace), lenient),
        _nodes(client, [each.name for each in bundle.nodes], lenient),
        {title_of(each): ref_of(each) for each in config},
    )


def _warn_of_orphans(client: "Client", targets: _Targets) -> None:
    queues = client.queues() if targets.config else []
    staying = (each.queue for each in queues if each.queue.name not in targets.config)
    renamed = {name for queue in staying for name in queue.full_former_names()}
    for status in queues:
        if (
            status.queue.name in targets.config
            and status.queue.name not in renamed
            and (left := status.pending + status.admitted)
        ):
            warn(f"{status.queue.name} still has {counted(left, 'workload')}. Those that wait cannot start without it.")


def delete(
    kind: kinds.Kind = "",
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", autocompletion=kinds.complete_names)] = None,
    files: Annotated[
        list[Path] | None, typer.Option("-f", "--filename", metavar="FILE", help="All that `apply` would read there.")
    ] = None,
    recursive: options.Recursive = False,
    namespace: InNamespace = "",
    lenient: Annotated[bool, typer.Option("--ignore-not-found", help="Pass over what is not there.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Change nothing, and say what would go.")] = False,
    server: options.Server = options.ADMISSION,
) -> None:
    """Cancel workloads and bookings, or remove nodes and queues. If one of those is not found, nothing changes.

    A workload's history stays. Nothing is touched in Kubernetes: delete a cluster's Jobs, nodes and queues with
    kubectl.
    """
    require(bool(kind) != bool(files), "KIND", "Give a kind and names, or else -f FILE.")
    if kind:
        kind, names = kinds.kind_and_names("delete", kind, names or [], kinds.WITH_BOOKINGS)
        require(names, "NAME", f"is missing. `moorage get {kind}` lists all.")
    paths = [file for path in files or () for file in options.files_at(path, recursive)]
    done = "would be deleted" if dry_run else "deleted"
    with connect(server) as client:
        targets = _named(client, kind, names or [], namespace, lenient) if kind else _in_files(client, paths, lenient)
        for workload in targets.workloads:
            ended = workload.status.state.finished
            if not (dry_run or ended):
                client.cancel(workload.spec.uid)
            print(plain(f"{title(workload)} {'had already ended' if ended else done}"), flush=True)
        _warn_of_orphans(client, targets)
        absent = set()
        if (targets.config or targets.nodes) and not dry_run:
            warnings = client.apply(removed_config=targets.config.values(), removed_nodes=targets.nodes).warnings
            absent = {ObjectRef(each.field, each.subject) for each in warnings}
    for name, ref in targets.config.items():
        print(plain(f"{name} {'was not there' if ref in absent else done}"))
    if targets.nodes:
        print(f"{counted(len(targets.nodes), 'node')} {done}")
