"""What a takeover keeps, in a ConfigMap, of the parts of Kueue that it removes or changes."""

import msgspec

from moorage.model.errors import MoorageError, Reason
from moorage_k8s.client.api import NAMESPACE, Api
from moorage_k8s.client.metadata import Json
from moorage_k8s.install.editing import Editor
from moorage_k8s.install.policies.policy import MADE_BY
from moorage_k8s.kueue.presence import CONFIG_MAPS

NAME, _KEY = "moorage-takeover", "saved.json"
PATH = CONFIG_MAPS.path(NAMESPACE, NAME)


class Saved(msgspec.Struct):
    # Webhook configurations and APIServices, whole, by kind and name.
    removed: dict[str, Json] = {}
    # What conversion.as_it_was gives, by the definition's name.
    definitions: dict[str, Json] = {}
    # Of each Deployment, by NAMESPACE/NAME.
    replicas: dict[str, int] = {}
    namespaces: list[str] = []


async def load(api: Api) -> Saved | None:
    if not (item := await api.find(PATH)):
        return None
    try:
        return msgspec.json.decode(item.get("data", {}).get(_KEY, ""), type=Saved)
    except msgspec.DecodeError as error:
        message = f"cannot be read, and it holds what the takeover changed. Put it back from a backup. ({error})"
        raise MoorageError(Reason.INVALID_FIELD, message, subject=f"ConfigMap {NAMESPACE}/{NAME}") from None


async def store(editor: Editor, saved: Saved) -> None:
    data = {_KEY: msgspec.json.encode(saved).decode()}
    await editor.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}})
    if item := await editor.api.find(PATH):
        await editor.edit(item, lambda new: new.update(data=data))
    else:
        meta = {"namespace": NAMESPACE, "name": NAME, "labels": {MADE_BY: "moorage"}}
        await editor.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta, "data": data})
    editor.say(f"ConfigMap {NAMESPACE}/{NAME}: holds what `moorage uninstall` puts back")
