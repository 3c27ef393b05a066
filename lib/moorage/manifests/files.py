"""Reads files of manifests and node tables as one bundle of domain values."""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from dataclasses import replace as with_fields
from itertools import chain
from pathlib import Path

from moorage.manifests import keys, kubernetes_shapes, node_tables, nodes, other_kinds, running
from moorage.manifests.configuration import kueue_settings, kueue_shapes
from moorage.manifests.configuration.config import CONFIG_KINDS, config_from
from moorage.manifests.jobs import job_from, jobset_from
from moorage.manifests.kinds.declaration import KIND as INTEGRATION
from moorage.manifests.kinds.declaration import Declaration
from moorage.manifests.kinds.in_files import DeclaredKinds, describes_a_kind
from moorage.manifests.kinds.registry import declaration_for
from moorage.manifests.labels import WORKLOAD_LABELS, labels_used_by, likely_spelling, unused_labels
from moorage.manifests.leader_worker_sets import one_group_from
from moorage.manifests.parsing.documents import read_objects
from moorage.manifests.parsing.fields import Field, Json, Reading, advice, quoted
from moorage.manifests.parsing.shapes import check_shape
from moorage.manifests.parsing.tables import read_table
from moorage.manifests.pod_groups import group_name, member_indexes, pod_from, pod_group_from
from moorage.manifests.running import RunningPods, allocation_from, controller_of, gang_of
from moorage.manifests.running_affinity import RunningAffinity
from moorage.model.config import Config, ConfigObject, Route, Settings
from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import Node
from moorage.model.placement import Allocation
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec

MAX_FILE_MIB = 128

Item = ConfigObject | Node | WorkloadSpec

_KINDS: dict[str, tuple[tuple[str, ...], Callable[[Field], Reading[Item]]]] = {
    **{kind: (versions, config_from) for kind, (versions, _, _) in CONFIG_KINDS.items()},
    "ConfigMap": (("v1",), kueue_settings.config_map_from),
    "Configuration": (kueue_settings.VERSIONS, kueue_settings.configuration_from),
    "CronJob": (("batch/v1",), other_kinds.cron_job_from),
    "Deployment": (("apps/v1",), other_kinds.replicas_from),
    "Job": (("batch/v1",), job_from),
    "JobSet": (("jobset.x-k8s.io/v1alpha2",), jobset_from),
    "LeaderWorkerSet": (("leaderworkerset.x-k8s.io/v1",), one_group_from),
    "Node": (("v1",), nodes.node_from),
    "Pod": (("v1",), pod_from),
    "StatefulSet": (("apps/v1",), other_kinds.replicas_from),
}
_VOLUME = re.compile(r".*\.volumes\[\d+\]\.(persistentVolumeClaim|ephemeral)")


@dataclass(frozen=True, slots=True)
class Bundle:
    config: Config
    nodes: tuple[Node, ...]
    workloads: tuple[WorkloadSpec, ...]
    # The pods that already have a node, gang by gang, and what else is known of each by its id.
    running: tuple[Allocation, ...]
    running_pods: Mapping[str, RunningPods]
    # For a pod group by name: the index in the group of each pod, pod set after pod set.
    member_indexes: Mapping[str, tuple[int, ...]]
    warnings: tuple[MoorageError, ...]
    _readings: tuple[Reading[Item], ...]

    @property
    def unnamed(self) -> list[Field]:
        """The workloads that have only a `generateName`."""
        return [each.root for each in self._readings if _is_generated(each.value, each.root)]

    def locate(self, error: MoorageError) -> MoorageError:
        """Gives file, line and field to an error whose subject is the name of one of the bundle's values."""
        named = [reading for reading in self._readings if reading.value.name == error.subject]
        suspects = named if error.subject else self._readings
        likely = [reading for reading in suspects if reading.origin(error.field)] or named
        return likely[0].locate(error) if len(likely) == 1 else error


class _Collector:
    def __init__(self, preview: bool, declared: DeclaredKinds) -> None:
        self._preview, self._declared = preview, declared
        self._readings: list[Reading[Item]] = []
        self._warnings: list[MoorageError] = []
        self._seen: dict[tuple[object, str, str], Field] = {}
        self._waiting: dict[str, list[Field]] = {}
        self._running: dict[str, list[Field]] = {}
        self._listed: list[tuple[Allocation, RunningPods]] = []

    def add_gang(self, row: Field, now_ms: int) -> None:
        self._listed.append(running.allocation_from_row(row, now_ms))
        self._claim((Allocation, "", self._listed[-1][0].id), row)

    def add(self, reading: Reading[Item]) -> None:
        if isinstance(reading.value, WorkloadSpec):
            reading = with_fields(reading, value=_as_new(reading.value, reading.root))
            reading = _without_volumes(reading) if self._preview else reading
        value = reading.value
        self._claim((type(value), getattr(value, "namespace", ""), value.name), reading.root)
        self._readings.append(reading)
        self._warnings += reading.warnings

    def _claim(self, key: tuple[object, str, str], root: Field) -> None:
        first = self._seen.setdefault(key, root)
        if first is root:
            return
        there = first.error("").subject
        if key[0] is Settings:
            why = "A Kueue Configuration and a Settings are the same object, of which a cluster has one."
            raise root.error(f"the cluster's settings are already given at {there}. {why} Merge them.")
        raise root.error(f"{quoted(key[2])} is already defined at {there}. Keep one.")

    def add_object(self, root: Field) -> None:
        kind = root["kind"].required().text()
        if kind in kueue_shapes.UNUSED_KINDS and root["apiVersion"].text().startswith(keys.KUEUE):
            self._warnings.append(root.warning(f"is left out: {kueue_shapes.UNUSED_KINDS[kind]}."))
            return
        if describes_a_kind(root):
            self._warnings.append(root.warning("is used only to read these files. Apply it to a cluster with kubectl."))
            return
        if declaration := declaration_for(self._declared.by_kind, root):
            self._add_declared(declaration, root)
            return
        is_known = kind in _KINDS and not other_kinds.is_of_another_project(root, _KINDS[kind][0])
        is_known = is_known and (kind != "ConfigMap" or kueue_settings.is_kueues_config_map(root))
        if why := other_kinds.why_left_out(root, is_known, (*_KINDS, *self._declared.by_kind)):
            self._warnings.append(root.warning(f"is left out: {why}."))
            return
        if other_version := self._declared.by_kind.get(kind):
            root["apiVersion"].required().choice(*other_version.api_versions)
        if kind not in _KINDS:
            known = sorted((*_KINDS, *self._declared.by_kind))
            raise root["kind"].error(f"unknown kind {quoted(kind)}. {advice(kind, known)}")
        versions, read = _KINDS[kind]
        root["apiVersion"].required().choice(*versions)
        # What an API server has stored was checked there, and may have fields of a newer Kubernetes.
        if not root["metadata"]["resourceVersion"].given:
            check_shape(root, kubernetes_shapes.SHAPES.get(kind))
        self._warnings += _unformed_groups(root)
        if kind == "Pod":
            self._add_pod(root)
        else:
            self.add(read(root))

    def _add_declared(self, declaration: Declaration, root: Field) -> None:
        if isinstance(found := self._declared.read(declaration, root), str):
            self._warnings.append(root.warning(f"is left out: {found}."))
        else:
            self._warnings += _unformed_groups(root, always=True)
            self.add(found)

    def _add_pod(self, pod: Field) -> None:
        if pod["status"]["phase"].text() in ("Succeeded", "Failed"):
            return
        if name := pod["metadata"]["name"].text():
            self._claim(("Pod", pod["metadata"]["namespace"].text("default"), name), pod)
        if pod["spec"]["nodeName"].text():
            self._running.setdefault(gang_of(pod), []).append(pod)
        elif group_name(pod).value:
            self._waiting.setdefault(gang_of(pod), []).append(pod)
        elif controller_of(pod):
            self._warnings.append(pod.warning("is left out: it has no node, and its owner is the workload."))
        else:
            self.add(pod_from(pod))

    def bundle(self) -> Bundle:
        indexes = {}
        for gang, members in self._waiting.items():
            if gang in self._running:
                self._warnings += (pod.warning("is left out: the rest of its group already runs.") for pod in members)
            else:
                self.add(pod_group_from(members))
                indexes[self._readings[-1].value.name] = member_indexes(members)
        values = [reading.value for reading in self._readings]
        config = Config.of(value for value in values if isinstance(value, ConfigObject))
        fleet = tuple(value for value in values if isinstance(value, Node))
        affinity = RunningAffinity(chain(*self._running.values()), fleet, config.namespaces)
        workloads = tuple(
            affinity.kept_apart(each.value, each.pod_templates)
            for each in self._readings
            if isinstance(each.value, WorkloadSpec)
        )
        from_pods = (allocation_from(gang, pods, affinity.tokens_of) for gang, pods in self._running.items())
        gangs = [*self._listed, *from_pods]
        return Bundle(
            config=config,
            nodes=fleet,
            workloads=workloads,
            running=tuple(allocation for allocation, _ in gangs),
            running_pods={allocation.id: pods for allocation, pods in gangs},
            member_indexes=indexes,
            warnings=(*self._warnings, *_unused_labels(self._readings)),
            _readings=tuple(self._readings),
        )


def _without_volumes(reading: Reading[Item]) -> Reading[Item]:
    spec = reading.value
    if not (isinstance(spec, WorkloadSpec) and any(map(_VOLUME.fullmatch, spec.unsupported))):
        return reading
    note = reading.root.warning("is placed as if every node reached its volumes. Only a cluster knows which do.")
    others = tuple(each for each in spec.unsupported if not _VOLUME.fullmatch(each))
    return with_fields(reading, value=replace(spec, unsupported=others), warnings=(*reading.warnings, note))


def _unused_labels(readings: list[Reading[Item]]) -> Iterator[MoorageError]:
    """A workload's Route may be stored already. Then only a label that looks misspelt is worth a warning."""
    routes = {each.value.name: labels_used_by(each.value) for each in readings if isinstance(each.value, Route)}
    used = frozenset().union(*routes.values())
    for reading in readings:
        if isinstance(spec := reading.value, WorkloadSpec):
            for key, why in unused_labels(spec.labels, used).items():
                label = reading.origins[f"labels[{key}]"]
                if not spec.route or spec.route in routes:
                    yield label.warning(why)
                elif advice := likely_spelling(key, WORKLOAD_LABELS):
                    yield label.warning(f'is ignored unless the Route "{spec.route}" uses it.{advice}')


def _unformed_groups(root: Field, *, always: bool = False) -> list[MoorageError]:
    holders = (root, root["spec"]["template"]) if always or root["kind"].text() in ("Job", "JobSet", "Pod") else ()
    marks = [each["metadata"]["labels"][key] for each in holders for key in (keys.GROUP, keys.COSCHEDULING_GROUP)]
    marks += (each["spec"]["schedulingGroup"] for each in holders)
    why = "is ignored: it joins objects only in a cluster. Here this one is a workload by itself."
    return [mark.warning(why) for mark in marks if mark.given]


def _is_generated(value: Item, root: Field) -> bool:
    return isinstance(value, WorkloadSpec) and value.kind != "PodGroup" and not root["metadata"]["name"].value


def _as_new(spec: WorkloadSpec, root: Field) -> WorkloadSpec:
    """A workload from a file is known by its name, and `generateName` makes another each time, as in Kubernetes."""
    return replace(spec, uid="", name=spec.name + secrets.token_hex(4) if _is_generated(spec, root) else spec.name)


def content_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_MIB * 2**20 + 1)
    except OSError as error:
        raise MoorageError(Reason.INVALID_FIELD, f"cannot be read: {error.strerror}.", subject=str(path)) from None
    if len(data) > MAX_FILE_MIB * 2**20:
        message = f"is above the limit of {MAX_FILE_MIB} MiB. Split it."
        raise MoorageError(Reason.LIMIT_EXCEEDED, message, subject=str(path))
    return data


def integrations_in(path: Path) -> list[Json]:
    """Raises unless the file has only valid ones."""
    objects = list(read_objects(content_of(path), str(path)))
    for root in objects:
        root["kind"].required().choice(INTEGRATION)
    DeclaredKinds(objects)
    return [each.value for each in objects]


def read_files(
    paths: Iterable[Path], running_paths: Iterable[Path] = (), now_ms: int = 0, *, preview: bool = False
) -> Bundle:
    """Raises a MoorageError that names the file, line, field and cause of the first fault.

    A table lists nodes, or running gangs if it is among `running_paths`. Those count their times back from `now_ms`.
    In a `preview` nothing starts, so volumes hold no workload back.
    """
    listed = (*((Path(each), False) for each in paths), *((Path(each), True) for each in running_paths))
    manifests = (path for path, _ in listed if path.suffix.lower() not in (".csv", ".tsv"))
    objects = {path: list(read_objects(content_of(path), str(path))) for path in manifests}
    collector = _Collector(preview, DeclaredKinds(filter(describes_a_kind, chain(*objects.values()))))
    for path, runs in listed:
        if path in objects:
            for root in objects[path]:
                collector.add_object(root)
        elif runs:
            rows = read_table(content_of(path), str(path), running.COLUMNS, running.OPTIONAL_COLUMNS, may_be_empty=True)
            for row in rows:
                collector.add_gang(row, now_ms)
        else:
            for node in node_tables.nodes_in(content_of(path), str(path)):
                collector.add(node)
    return collector.bundle()
