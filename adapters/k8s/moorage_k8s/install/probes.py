"""Finds out, with dry runs, which of the admission policies an API server is applying."""

import re
from http import HTTPStatus

from moorage.manifests import keys
from moorage_k8s.client.api import DEPLOYMENTS, JOBS, PODS, Api, ApiError, Resource
from moorage_k8s.client.metadata import Json
from moorage_k8s.core import label_names
from moorage_k8s.install.policies import guards
from moorage_k8s.install.policies.pods import PROBE, REFUSED

_CRON_JOBS = Resource("batch", ("v1",), "cronjobs", "CronJob")
_OUR_WEBHOOK_FAILED = re.compile(r'failed calling webhook "[\w-]+\.moorage\.dev"')
_QUEUED = {keys.QUEUE_LABELS[0]: "moorage-probe"}
# The pod meets the strictest pod security level, and the quotas that demand a size.
_LIMITS = {"cpu": "100m", "memory": "128Mi"}
_CONTAINER: Json = {
    "name": "probe",
    "image": "registry.k8s.io/pause:3.10",
    "resources": {"limits": _LIMITS},
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
}
_POD: Json = {
    "restartPolicy": "Never",
    "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    "containers": [_CONTAINER],
}
_JOB = {"template": {"spec": _POD}}
_GPU_POD = _POD | {"containers": [_CONTAINER | {"resources": {"limits": _LIMITS | {"nvidia.com/gpu": "1"}}}]}
_DEPLOYMENT = {
    "selector": {"matchLabels": _QUEUED},
    "template": {"metadata": {"labels": _QUEUED}, "spec": _POD | {"restartPolicy": "Always"}},
}


async def policies_in_force(api: Api) -> list[bool]:
    """One answer for each of several policies that every installation has. A webhook that is down gives both."""
    try:
        return await _probe_policies(api)
    except ApiError as error:
        if not _OUR_WEBHOOK_FAILED.search(str(error)):
            raise
        return [True, False]


async def _probe_policies(api: Api) -> list[bool]:
    pods = [await _dry_run(api, PODS, labels, _POD) for labels in ({keys.MANAGED: keys.BY_PARENT}, _QUEUED)]
    job = await _dry_run(api, JOBS, _QUEUED, _JOB)
    cron = await _dry_run(api, _CRON_JOBS, _QUEUED, {"schedule": "@daily", "jobTemplate": {"spec": _JOB}})
    deployment = await _dry_run(api, DEPLOYMENTS, _QUEUED, _DEPLOYMENT)
    templates = (cron["jobTemplate"], deployment["template"])
    return [
        *(pod["schedulerName"] == label_names.SCHEDULER for pod in pods),
        keys.MANAGED in job["template"]["metadata"]["labels"],
        *(keys.SUBMITTER in each.get("metadata", {}).get("annotations", {}) for each in templates),
        await _refuses(api, guards.NODE_NAME.name, {keys.MANAGED: REFUSED}, _POD),
        await _refuses(api, guards.UNQUEUED, {}, _GPU_POD),
    ]


async def adds_device_tolerations(api: Api) -> bool:
    """Whether the ExtendedResourceToleration plugin is on. No quota or policy knows this device."""
    device = "moorage.dev/probe"
    container = _CONTAINER | {"resources": {"limits": _LIMITS | {device: "1"}}}
    created = await _dry_run(api, PODS, {}, _POD | {"containers": [container]})
    return any(each.get("key") == device for each in created.get("tolerations", ()))


async def _refuses(api: Api, policy: str, labels: dict[str, str], spec: Json) -> bool:
    try:
        await _dry_run(api, PODS, labels, spec)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return f"{policy}.moorage.dev" in str(error)
    return False


async def _dry_run(api: Api, resource: Resource, labels: dict[str, str], spec: Json) -> Json:
    item = {"metadata": {"generateName": PROBE, "labels": labels}, "spec": spec}
    # A cluster may forbid pods in `default`.
    namespace = api.namespace if await api.find(f"/api/v1/namespaces/{api.namespace}") else "default"
    created: Json = (await api.post(resource.path(namespace), item, dryRun="All"))["spec"]
    return created
