"""Lends one control plane to several test files, as a start and an install cost more than most files' tests."""

import asyncio
import json
import time
from contextlib import ExitStack, contextmanager

from moorage_k8s.install.install import install
from moorage_sandbox.control_plane import ControlPlane
from tests.support.adapter_rights import adapter_kubeconfig
from tests.support.api_calls import AT_ONCE, served_kinds

_ROUNDS, _PAUSE_S = 20, 0.2
# The API server and its controllers remember something of these after they have changed or gone.
_LASTING = ("/apis/apiextensions.k8s.io/", "/apis/admissionregistration.k8s.io/")
_MERGE_PATCH = {"Content-Type": "application/merge-patch+json"}


def with_moorage_installed(cluster):
    asyncio.run(install(cluster.kubeconfig))
    adapter_kubeconfig(cluster)


class SharedPlane:
    """Each borrower finds the objects that `set_up` left, and no others. A plane that cannot be put back is stopped."""

    def __init__(self, new_folder):
        self._new_folder = new_folder
        self._running = ExitStack()
        self._set_up = None

    def close(self):
        self._set_up = None
        self._running.close()

    @contextmanager
    def lent(self, set_up):
        if set_up is not self._set_up or not _put_back(self._cluster, self._at_first):
            self.close()
            self._cluster = self._running.enter_context(ControlPlane(self._new_folder()))
            set_up(self._cluster)
            self._set_up, self._at_first = set_up, every_object(self._cluster)
        yield self._cluster


def every_object(cluster):
    """By path, less the fields and objects that Kubernetes keeps for itself."""
    kinds, objects = {}, {}
    for kind in served_kinds(cluster):
        if {"list", "delete"} <= set(kind.verbs) and kind.api_version != "events.k8s.io/v1":
            kinds.setdefault((kind.api_version.rpartition("/")[0], kind.plural), kind)
    for kind in kinds.values():
        for item in json.loads(cluster.read(kind.path()))["items"]:
            meta = item["metadata"]
            if "apiserver.kubernetes.io/identity" not in meta.get("labels", ()):
                del meta["resourceVersion"]
                for part, field in ((meta, "managedFields"), (meta, "generation"), (item, "status")):
                    part.pop(field, None)
                objects[kind.path(meta.get("namespace"), meta["name"])] = item
    return objects


def _differences(cluster, wanted):
    found = every_object(cluster)
    return {path: found.get(path) for path in found.keys() | wanted.keys() if found.get(path) != wanted.get(path)}


def _can_be_undone(path, found, wanted):
    if path.startswith(_LASTING) or found is None:
        return False
    if wanted is None:
        return path.rpartition("/")[0] != "/api/v1/namespaces"
    return found["metadata"]["uid"] == wanted["metadata"]["uid"]


def _put_back(cluster, wanted):
    """True once two looks in a row find no difference, as a controller may still act on what has just gone."""
    was_clean = False
    for _ in range(_ROUNDS):
        differences = _differences(cluster, wanted)
        if was_clean and not differences:
            return True
        if not all(_can_be_undone(path, found, wanted.get(path)) for path, found in differences.items()):
            return False
        for path, found in differences.items():
            if path in wanted:
                version = json.loads(cluster.read(path))["metadata"]["resourceVersion"]
                meta = wanted[path]["metadata"] | {"resourceVersion": version}
                cluster.call("PUT", path, wanted[path] | {"metadata": meta})
                continue
            cluster.call("DELETE", path, AT_ONCE)
            if found["metadata"].get("finalizers"):
                cluster.call("PATCH", path, {"metadata": {"finalizers": None}}, _MERGE_PATCH)
        was_clean = not differences
        time.sleep(_PAUSE_S)
    return False
