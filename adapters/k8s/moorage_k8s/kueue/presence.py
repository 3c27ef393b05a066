"""Finds Kueue in a cluster: its webhooks, its controller and its configuration."""

from typing import NamedTuple

from moorage.manifests.configuration.kueue_settings import config_map_from
from moorage.manifests.configuration.kueue_shapes import OF_THE_PROCESS
from moorage.manifests.parsing.fields import Field
from moorage.model.config import Settings
from moorage.model.errors import MoorageError
from moorage_k8s.client.api import Api, Resource
from moorage_k8s.client.metadata import Json
from moorage_k8s.install.kueue_check import controllers, namespaces_of, webhooks
from moorage_k8s.install.kueue_check import refuse_if_active as refuse_if_active
from moorage_k8s.install.policies.policy import GROUP
from moorage_k8s.install.webhook_registration import MUTATING_WEBHOOKS

VALIDATING_WEBHOOKS = Resource(GROUP, ("v1",), "validatingwebhookconfigurations", "ValidatingWebhookConfiguration")
CONFIG_MAPS = Resource("", ("v1",), "configmaps", "ConfigMap")
# Every installation has these, and they say nothing of how work is scheduled.
_NOT_ABOUT_SCHEDULING = {*OF_THE_PROCESS, "integrations"} - {"featureGates"}
_CONFIG_MAP = "kueue-manager-config"


class Installation(NamedTuple):
    webhooks: list[Json]
    namespaces: list[str]
    controllers: list[Json]


async def installation(api: Api, namespaces: list[str]) -> Installation:
    """`namespaces` are those in which it was found before its webhooks were removed."""
    hooks = [*await webhooks(api, MUTATING_WEBHOOKS), *await webhooks(api, VALIDATING_WEBHOOKS)]
    namespaces = sorted({*namespaces_of(hooks), *namespaces})
    return Installation(hooks, namespaces, await controllers(api, namespaces))


async def configuration(api: Api, namespaces: list[str]) -> tuple[Json, Settings, list[MoorageError]] | None:
    """Kueue's ConfigMap, the Settings that it comes to, and what of it is not honoured."""
    mounted = [
        (each["metadata"]["namespace"], volume["configMap"]["name"])
        for each in await controllers(api, namespaces)
        for volume in each["spec"]["template"]["spec"].get("volumes", ())
        if volume.get("configMap", {}).get("name", "").endswith("manager-config")
    ]
    for namespace, name in (*mounted, *((each, _CONFIG_MAP) for each in namespaces)):
        if item := await api.find(CONFIG_MAPS.path(namespace, name)):
            reading = config_map_from(Field(item))
            return item, reading.value, [each for each in reading.warnings if each.field not in _NOT_ABOUT_SCHEDULING]
    return None
