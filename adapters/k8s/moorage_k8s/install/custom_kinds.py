"""Puts the kinds that admins have declared into use, and gives Moorage's accounts the rights that they need."""

from collections.abc import Iterable
from http import HTTPStatus

import msgspec

from moorage.manifests.kinds.registry import built_in
from moorage.model.errors import MoorageError, Reason
from moorage_k8s.cache.declared_kinds import read_declarations
from moorage_k8s.cache.definitions import DECLARED_KINDS
from moorage_k8s.client.api import ApiError
from moorage_k8s.client.metadata import Json, annotations_of
from moorage_k8s.core import label_names
from moorage_k8s.install.editing import Editor
from moorage_k8s.install.policies.policy import MADE_BY
from moorage_k8s.kinds import use_declarations
from moorage_k8s.kinds.declared import declared

_RBAC, _NAME = "rbac.authorization.k8s.io", "moorage-declared-kinds"
_ACCOUNTS = ("moorage-adapter", "moorage-installer")
_HEAD = {"apiVersion": f"{_RBAC}/v1", "metadata": {"name": _NAME, "labels": {MADE_BY: "moorage"}}}
PATHS = tuple(f"/apis/{_RBAC}/v1/{each}/{_NAME}" for each in ("clusterrolebindings", "clusterroles"))


async def use_all(editor: Editor) -> list[Json]:
    """Returns the Integrations. Raises if one is invalid, as its kind would otherwise lose its policies."""
    items = await editor.api.items(DECLARED_KINDS)
    declarations, errors = read_declarations(items)
    for name, error in errors.items():
        message = f"{error.message} Correct it, and run this again."
        raise MoorageError(Reason.INVALID_FIELD, message, field=error.field, subject=f"Integration {name}")
    use_declarations(declarations)
    return items


def rights(namespaces: Iterable[str]) -> list[Json]:
    """The installer's account hands the work back when the chart is uninstalled."""
    resources = [each.resource for name, each in declared().items() if name not in built_in()]
    verbs = ["get", "list", "watch", "patch", "update"]
    rules = [{"apiGroups": [each.group], "resources": [each.plural], "verbs": verbs} for each in resources]
    subjects = [
        {"kind": "ServiceAccount", "name": name, "namespace": each}
        for each in sorted(set(namespaces))
        for name in _ACCOUNTS
    ]
    role = {"apiGroup": _RBAC, "kind": "ClusterRole", "name": _NAME}
    binding = _HEAD | {"kind": "ClusterRoleBinding", "roleRef": role, "subjects": subjects}
    return [_HEAD | {"kind": "ClusterRole", "rules": rules}, binding] if rules else []


def _spec_text(item: Json) -> str:
    return msgspec.json.encode(item["spec"], order="sorted").decode()


def is_installed(item: Json) -> bool:
    return bool(annotations_of(item).get(label_names.INSTALLED) == _spec_text(item))


async def note_installed(editor: Editor, items: list[Json]) -> None:
    def note(item: Json) -> None:
        item["metadata"].setdefault("annotations", {})[label_names.INSTALLED] = _spec_text(item)

    await editor.edit_all(items, note, "is in use")


async def remove_rights(editor: Editor) -> None:
    for path in PATHS if await editor.api.items(DECLARED_KINDS) else ():
        try:
            await editor.delete_if_there(path)
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            editor.tell(f"Warning: the rights {_NAME} stay. Delete that ClusterRole and its binding.")
