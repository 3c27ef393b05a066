"""Finds the extended resources that DRA serves, and notes for the adapter that the policies know them."""

from moorage_k8s.cache.device_stores import DEVICE_CLASSES, read_class
from moorage_k8s.client.api import Api
from moorage_k8s.client.metadata import Json, annotations_of
from moorage_k8s.core import label_names
from moorage_k8s.install.editing import Editor

_KUBE_SYSTEM = "/api/v1/namespaces/kube-system"


async def served(api: Api) -> list[str]:
    """The API server drops a class's extended resource unless kube-scheduler can serve it."""
    return sorted({read_class(each).extended_resource for each in await api.items(DEVICE_CLASSES)} - {""})


async def noted(api: Api) -> list[str]:
    return annotations_of(await api.get(_KUBE_SYSTEM)).get(label_names.DRA_RESOURCES, "").split()


async def note(editor: Editor, resources: list[str]) -> None:
    def edit(namespace: Json) -> None:
        annotations_of(namespace).pop(label_names.DRA_RESOURCES, None)
        if resources:
            namespace["metadata"].setdefault("annotations", {})[label_names.DRA_RESOURCES] = " ".join(resources)

    what = f"notes that DRA serves {', '.join(resources)}" if resources else "no longer notes what DRA serves"
    await editor.edit_all([await editor.api.get(_KUBE_SYSTEM)], edit, what)
