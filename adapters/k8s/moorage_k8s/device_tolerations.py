"""Notes in the cluster whether its API server lets pods tolerate the taints of the devices that they ask for.

Only a dry run of a pod shows that, and the adapter may create none. So `install` looks, and leaves a label.
"""

from moorage_k8s import marks
from moorage_k8s.api import ApiError
from moorage_k8s.editing import Editor
from moorage_k8s.fields import Json, labels_of
from moorage_k8s.probes import adds_device_tolerations


async def _set_label(editor: Editor, present: bool, what: str) -> None:
    def edit(namespace: Json) -> None:
        labels = {key: value for key, value in labels_of(namespace).items() if key != marks.DEVICE_TOLERATIONS}
        namespace["metadata"]["labels"] = labels | ({marks.DEVICE_TOLERATIONS: "true"} if present else {})

    await editor.edit_all([await editor.api.get("/api/v1/namespaces/kube-system")], edit, what)


async def note(editor: Editor) -> None:
    try:
        found = await adds_device_tolerations(editor.api)
        await _set_label(editor, found, f"notes that ExtendedResourceToleration is {'on' if found else 'off'}")
    except ApiError as error:
        if error.passing:
            raise
        editor.tell(f"Warning: GPU pods or their flavors must name the taints that they tolerate, since: {error}")


async def forget(editor: Editor) -> None:
    await _set_label(editor, False, f"loses the label {marks.DEVICE_TOLERATIONS}")
