"""Notes in the cluster whether its API server lets pods tolerate the taints of the devices that they ask for.

Only a dry run of a pod shows that, and the adapter may create none. So `install` looks, and leaves a label.
"""

from moorage_k8s.client.api import ApiError
from moorage_k8s.client.metadata import Json, labels_of
from moorage_k8s.core import label_names
from moorage_k8s.install.editing import Editor
from moorage_k8s.install.probes import adds_device_tolerations


async def _set_label(editor: Editor, present: bool, what: str) -> None:
    def edit(namespace: Json) -> None:
        labels = {key: value for key, value in labels_of(namespace).items() if key != label_names.DEVICE_TOLERATIONS}
        namespace["metadata"]["labels"] = labels | ({label_names.DEVICE_TOLERATIONS: "true"} if present else {})

    await editor.edit_all([await editor.api.get("/api/v1/namespaces/kube-system")], edit, what)


async def note(editor: Editor) -> None:
    try:
        found = await adds_device_tolerations(editor.api)
        await _set_label(editor, found, f"notes that ExtendedResourceToleration is {'on' if found else 'off'}")
    except ApiError as error:
        if error.retryable:
            raise
        editor.tell(f"Warning: GPU pods or their flavors must name the taints that they tolerate, since: {error}")


async def forget(editor: Editor) -> None:
    await _set_label(editor, False, f"loses the label {label_names.DEVICE_TOLERATIONS}")
