"""Makes the requests that kubectl would in the plain cases, as starting it costs ten times what they do.

Anything else, and any failure, raises `NeedsKubectl`, so that tests see kubectl's own merges and messages.
"""

import argparse
import json
from http import HTTPStatus
from http.client import HTTPException
from typing import NamedTuple
from urllib.parse import urlencode
from weakref import WeakKeyDictionary

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
AT_ONCE = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}
_DISCOVERY = {"Accept": "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"}
_PATCH_TYPES = {"merge": "application/merge-patch+json", "strategic": "application/strategic-merge-patch+json"}
_known_kinds = WeakKeyDictionary()


class NeedsKubectl(Exception):
    pass


class Kind(NamedTuple):
    api_version: str
    name: str
    plural: str
    namespaced: bool
    verbs: list[str]

    def path(self, namespace="", name=""):
        root = "/apis" if "/" in self.api_version else "/api"
        scope = f"/namespaces/{namespace}" if namespace and self.namespaced else ""
        return f"{root}/{self.api_version}{scope}/{self.plural}/{name}".rstrip("/")


def served_kinds(cluster):
    """In kubectl's order: the core group first, and each group's preferred version before its others."""
    groups = (group for root in ("/api", "/apis") for group in _call(cluster, "GET", root, None, _DISCOVERY)["items"])
    return [
        Kind(
            f"{group['metadata'].get('name', '')}/{version['version']}".lstrip("/"),
            each["responseKind"]["kind"],
            each["resource"],
            each["scope"] == "Namespaced",
            each["verbs"],
        )
        for group in groups
        for version in group["versions"]
        for each in version.get("resources", ())
    ]


def _find_kind(cluster, is_wanted):
    if not any(map(is_wanted, _known_kinds.get(cluster, ()))):
        _known_kinds[cluster] = served_kinds(cluster)
    if found := next(filter(is_wanted, _known_kinds[cluster]), None):
        return found
    raise NeedsKubectl


def _kind_called(cluster, word):
    word = {"crd": "customresourcedefinitions", "pdb": "poddisruptionbudgets"}.get(word, word).lower()
    return _find_kind(cluster, lambda kind: word in (kind.plural, kind.name.lower()))


def _send(cluster, *request):
    try:
        return cluster.call(*request)
    except (OSError, HTTPException) as error:
        raise NeedsKubectl from error


def _call(cluster, method, path, body=None, headers=None, **query):
    url = f"{path}?{urlencode({key: value for key, value in query.items() if value})}"
    status, answer = _send(cluster, method, url, body, headers)
    if status >= HTTPStatus.MULTIPLE_CHOICES:
        raise NeedsKubectl(answer)
    return json.loads(answer)


_READ = argparse.ArgumentParser(allow_abbrev=False)
_READ.add_argument("kinds")
_READ.add_argument("name", nargs="?", default="")
_READ.add_argument("-l", "--selector")
_READ.add_argument("--field-selector")
_READ.add_argument("-n", default="default")
_READ.add_argument("-A", action="store_true")

_WRITE = argparse.ArgumentParser(allow_abbrev=False)
_WRITE.add_argument("-n", default="default")
_WRITE.add_argument("--as", dest="user")
_WRITE.add_argument("--field-manager")
_WRITE.add_argument("--subresource", default="")
_WRITE.add_argument("--type", choices=_PATCH_TYPES, default="merge")
_WRITE.add_argument("--dry-run", choices=["server"])
_WRITE.add_argument("--validate", choices=["false"])


def _parse(parser, words):
    flags, unknown = parser.parse_known_args(words)
    if unknown:
        raise NeedsKubectl
    return flags


def _write(cluster, method, path, body, flags, manager, **query):
    headers = {"Impersonate-User": flags.user} if flags.user else {}
    if method == "PATCH":
        headers["Content-Type"] = _PATCH_TYPES[flags.type]
    query |= {"fieldManager": flags.field_manager or manager, "dryRun": flags.dry_run and "All"}
    return _as_shown(_call(cluster, method, path, body, headers, **query))


def _as_shown(item):
    item["metadata"].pop("managedFields", None)
    return item


def get(cluster, *words):
    asked = _parse(_READ, words)
    kinds = [_kind_called(cluster, each) for each in asked.kinds.split(",")]
    if asked.name:
        [kind] = kinds
        return _as_shown(_call(cluster, "GET", kind.path(asked.n, asked.name)))
    query = {"labelSelector": asked.selector, "fieldSelector": asked.field_selector}
    items = [
        {"apiVersion": kind.api_version, "kind": kind.name} | _as_shown(each)
        for kind in kinds
        for each in _call(cluster, "GET", kind.path("" if asked.A else asked.n), **query)["items"]
    ]
    return {"apiVersion": "v1", "kind": "List", "items": items}


def _placed(cluster, item, flags):
    """Its kind, and a copy of it in the namespace that kubectl would send it to."""
    kind = _find_kind(cluster, lambda each: (each.api_version, each.name) == (item["apiVersion"], item["kind"]))
    meta = {"namespace": flags.n} | item["metadata"]
    if not kind.namespaced:
        del meta["namespace"]
    return kind, item | {"metadata": meta}


def _post(cluster, kind, item, flags, manager):
    path = kind.path(item["metadata"].get("namespace"))
    return _write(cluster, "POST", path, item, flags, manager, fieldValidation="Ignore" if flags.validate else "Strict")


def create(cluster, item, *words):
    flags = _parse(_WRITE, words)
    return _post(cluster, *_placed(cluster, item, flags), flags, "kubectl-create")


def apply_new(cluster, item, *words):
    """Returns the line that kubectl would print. Only kubectl can apply to an object that exists."""
    flags = _parse(_WRITE, words)
    kind, item = _placed(cluster, item, flags)
    meta = item["metadata"]
    if "name" not in meta or _send(cluster, "GET", kind.path(meta.get("namespace"), meta["name"]))[0] == HTTPStatus.OK:
        raise NeedsKubectl
    meta["annotations"] = {key: value for key, value in (meta.get("annotations") or {}).items() if key != LAST_APPLIED}
    meta["annotations"][LAST_APPLIED] = json.dumps(item, sort_keys=True, separators=(",", ":")) + "\n"
    _post(cluster, kind, item, flags, "kubectl-client-side-apply")
    group = kind.api_version.rpartition("/")[0]
    title = f"{kind.name.lower()}.{group}".rstrip(".")
    return f"{title}/{meta['name']} created{' (server dry run)' if flags.dry_run else ''}\n"


def patch(cluster, kind, name, change, *words):
    flags = _parse(_WRITE, words)
    path = f"{_kind_called(cluster, kind).path(flags.n, name)}/{flags.subresource}".rstrip("/")
    _write(cluster, "PATCH", path, change, flags, "kubectl-patch")


def delete_all(cluster, kinds):
    for each in kinds.split(","):
        _call(cluster, "DELETE", _kind_called(cluster, each).path("default"), AT_ONCE)
