"""Finds out, with dry runs, which of the admission policies an API server is applying."""

from moorage.manifests import keys
from moorage_k8s import marks
from moorage_k8s.api import PODS, Api, Resource
from moorage_k8s.fields import Json
from moorage_k8s.kinds.job import JobKind

_CRON_JOBS = Resource("batch", ("v1",), "cronjobs", "CronJob")
_QUEUED = {keys.QUEUE_LABELS[0]: "moorage-probe"}
# It meets the strictest pod security level, and the quotas that demand a size.
_POD = {
    "restartPolicy": "Never",
    "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    "containers": [
        {
            "name": "probe",
            "image": "registry.k8s.io/pause:3.10",
            "resources": {"limits": {"cpu": "100m", "memory": "128Mi"}},
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
    ],
}
_JOB = {"template": {"spec": _POD}}


async def policies_in_force(api: Api) -> list[bool]:
    pod = await _dry_run(api, PODS, {keys.MANAGED: "true"}, _POD)
    job = await _dry_run(api, JobKind.resource, _QUEUED, _JOB)
    cron = await _dry_run(api, _CRON_JOBS, _QUEUED, {"schedule": "@daily", "jobTemplate": {"spec": _JOB}})
    return [
        pod["schedulerName"] == marks.SCHEDULER,
        keys.MANAGED in job["template"]["metadata"]["labels"],
        keys.SUBMITTER in cron["jobTemplate"].get("metadata", {}).get("annotations", {}),
    ]


async def _dry_run(api: Api, resource: Resource, labels: dict[str, str], spec: Json) -> Json:
    item = {"metadata": {"generateName": "moorage-probe-", "labels": labels}, "spec": spec}
    created: Json = (await api.post(resource.path("default"), item, dryRun="All"))["spec"]
    return created
