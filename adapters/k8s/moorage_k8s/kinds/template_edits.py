"""Edits a suspended object's pod templates for an order of nodes, and undoes that.

A pod's node selector is fixed when it is created, and that is also when GKE reads which request it consumes.
"""

from collections.abc import Sequence
from copy import deepcopy

from moorage_k8s.client.metadata import Json
from moorage_k8s.core import label_names
from moorage_k8s.core.reconcile.actions import TemplateEdit
from moorage_k8s.kinds.integration import Integration


def _annotations(template: Json) -> dict[str, str]:
    return (template.get("metadata") or {}).get("annotations") or {}


def is_edited(templates: Sequence[Json]) -> bool:
    return any(label_names.EDITED_FOR_ORDER in _annotations(each) for each in templates)


def undo(template: Json) -> None:
    if (added := _annotations(template).pop(label_names.EDITED_FOR_ORDER, None)) is None:
        return
    for key in (label_names.CONSUMES, label_names.CONSUMES_CLASS):
        _annotations(template).pop(key, None)
    for key in added.split(","):
        template["spec"].get("nodeSelector", {}).pop(key, None)


def apply(edit: TemplateEdit, template: Json) -> None:
    own = template["spec"].get("nodeSelector", {})
    added = {key: value for key, value in edit.node_selector.items() if key not in own}
    if added:
        template["spec"]["nodeSelector"] = own | added
    if added or edit.annotations:
        mark = {label_names.EDITED_FOR_ORDER: ",".join(sorted(added))}
        template.setdefault("metadata", {})["annotations"] = _annotations(template) | edit.annotations | mark


def as_written(integration: Integration, item: Json) -> Json:
    if not (integration.can_suspend and is_edited(integration.templates(item))):
        return item
    item = deepcopy(item)
    for template in integration.templates(item):
        undo(template)
    return item
