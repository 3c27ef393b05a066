"""A stand-in for JobSet's controller, written from its API reference: `async with jobset_controller(cluster):`.

It makes, suspends, resumes and restarts child Jobs, and keeps a JobSet's status. It has no headless Service,
success policy, failure rules or dependsOn, and no webhook: it gives the webhook's defaults to the children.
"""

import asyncio
import copy
from contextlib import asynccontextmanager, suppress

from moorage.model.errors import MoorageError
from tests.k8s.stand_ins import OPEN, StandIn, has, running, set_condition
from tests.support import k8s_objects
from tests.support.k8s_objects import apply
from tests.support.waiting import eventually

VERSION = "jobset.x-k8s.io/v1alpha2"
PREFIX = "jobset.sigs.k8s.io/"
CONTROLLER = f"{PREFIX}jobset-controller"
RESTART_ATTEMPT = f"{PREFIX}restart-attempt"
REPLICATED_JOBS = {
    "type": "array",
    "x-kubernetes-list-type": "map",
    "x-kubernetes-list-map-keys": ["name"],
    "items": {
        **OPEN,
        "required": ["name", "template"],
        "properties": {"name": {"type": "string"}, "replicas": {"type": "integer", "default": 1}, "template": OPEN},
    },
}
SPEC = {**OPEN, "properties": {"replicatedJobs": REPLICATED_JOBS, "suspend": {"type": "boolean"}}}
DEFINITION = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "jobsets.jobset.x-k8s.io"},
    "spec": {
        "group": "jobset.x-k8s.io",
        "scope": "Namespaced",
        "names": {"plural": "jobsets", "singular": "jobset", "kind": "JobSet"},
        "versions": [
            {
                "name": "v1alpha2",
                "served": True,
                "storage": True,
                "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": SPEC, "status": OPEN}}},
            }
        ],
    },
}


def define_jobsets(cluster):
    apply(cluster, DEFINITION)
    cluster.kubectl("wait", "--for=condition=Established", f"crd/{DEFINITION['metadata']['name']}")
    # A mutating policy refuses a new kind until the API server has read its schema, some seconds later.
    eventually(lambda: accepts_jobsets(cluster))


def accepts_jobsets(cluster):
    with suppress(MoorageError):
        return apply(cluster, k8s_objects.jobset("probe"), flags=["--dry-run=server"])


@asynccontextmanager
async def jobset_controller(cluster):
    await asyncio.to_thread(define_jobsets, cluster)
    async with running(cluster, Controller):
        yield


def children_of(jobset, restarts):
    """For each replicated Job in order, the Jobs that it should have."""
    total = sum(each["replicas"] for each in jobset["spec"]["replicatedJobs"])
    before = 0
    for replicated in jobset["spec"]["replicatedJobs"]:
        indexes = range(replicated["replicas"])
        yield replicated["name"], [child(jobset, replicated, each, before + each, total, restarts) for each in indexes]
        before += replicated["replicas"]


def child(jobset, replicated, index, global_index, total, restarts):
    parent = jobset["metadata"]
    marks = {
        "jobset-name": parent["name"],
        "jobset-uid": parent["uid"],
        "replicatedjob-name": replicated["name"],
        "replicatedjob-replicas": replicated["replicas"],
        "global-replicas": total,
        "job-index": index,
        "job-global-index": global_index,
        "restart-attempt": restarts,
    }
    job = {"apiVersion": "batch/v1", "kind": "Job", **copy.deepcopy(replicated["template"])}
    for holder in (job, job["spec"]["template"]):
        for field in ("labels", "annotations"):
            kept = holder.setdefault("metadata", {}).setdefault(field, {})
            kept |= {PREFIX + key: str(value) for key, value in marks.items()}
    owner = {"apiVersion": VERSION, "kind": "JobSet", "name": parent["name"], "uid": parent["uid"], "controller": True}
    job["metadata"] |= {
        "name": f"{parent['name']}-{replicated['name']}-{index}",
        "namespace": parent["namespace"],
        "ownerReferences": [owner | {"blockOwnerDeletion": True}],
    }
    job["spec"].setdefault("completionMode", "Indexed")
    job["spec"]["template"]["spec"].setdefault("restartPolicy", "OnFailure")
    job["spec"]["suspend"] = jobset["spec"].get("suspend", False)
    return job


def counts(name, jobs):
    def ready(job):
        size = min(job["spec"]["parallelism"], job["spec"].get("completions", job["spec"]["parallelism"]))
        return job["status"].get("ready", 0) + job["status"].get("succeeded", 0) >= size

    going = [job for job in jobs if not has(job, "Complete") and not has(job, "Failed")]
    return {
        "name": name,
        "ready": sum(map(ready, going)),
        "active": sum(job["status"].get("active", 0) > 0 for job in going),
        "suspended": sum(job["spec"]["suspend"] for job in going),
        "succeeded": sum(has(job, "Complete") for job in jobs),
        "failed": sum(has(job, "Failed") for job in jobs),
    }


def path(item):
    plural = "jobsets" if item.get("kind") == "JobSet" else "jobs"
    version = VERSION if plural == "jobsets" else "batch/v1"
    return f"/apis/{version}/namespaces/{item['metadata']['namespace']}/{plural}/{item['metadata']['name']}"


class Controller(StandIn):
    async def round(self):
        for jobset in (await self.call("GET", f"/apis/{VERSION}/jobsets")).get("items", ()):
            ours = jobset["spec"].get("managedBy", CONTROLLER) == CONTROLLER
            if ours and "deletionTimestamp" not in jobset["metadata"]:
                await self._reconcile(jobset)

    async def _reconcile(self, jobset):
        selector = f"{PREFIX}jobset-uid={jobset['metadata']['uid']}"
        listed = await self.call("GET", "/apis/batch/v1/jobs", labelSelector=selector)
        if "items" not in listed:
            return
        status = copy.deepcopy(jobset.get("status", {}))
        restarts, over = status.setdefault("restarts", 0), "terminalState" in status
        jobs = {}
        for job in listed["items"]:
            left_over = over and not has(job, "Complete") and not has(job, "Failed")
            if not left_over and int(job["metadata"]["labels"][RESTART_ATTEMPT]) == restarts:
                jobs[job["metadata"]["name"]] = job
            elif "deletionTimestamp" not in job["metadata"]:
                await self.call("DELETE", path(job), {"propagationPolicy": "Foreground"})
        if over:
            return
        wanted = dict(children_of(jobset, restarts))
        status["replicatedJobsStatus"] = [
            counts(name, [jobs[each["metadata"]["name"]] for each in children if each["metadata"]["name"] in jobs])
            for name, children in wanted.items()
        ]
        await self._advance(jobset, status, wanted, jobs)
        if status != jobset.get("status"):
            await self.call("PUT", f"{path(jobset)}/status", jobset | {"status": status})

    async def _advance(self, jobset, status, wanted, jobs):
        spec, tallies = jobset["spec"], status["replicatedJobsStatus"]
        if any(each["failed"] for each in tallies):
            if status["restarts"] < spec.get("failurePolicy", {}).get("maxRestarts", 0):
                status["restarts"] = status["restartsCountTowardsMax"] = status["restarts"] + 1
            else:
                status["terminalState"] = "Failed"
                set_condition(status, "Failed", True, "ReachedMaxRestarts" if "failurePolicy" in spec else "FailedJobs")
            return
        if all(each["succeeded"] == len(wanted[each["name"]]) for each in tallies):
            status["terminalState"] = "Completed"
            set_condition(status, "Completed", True, "AllJobsCompleted")
            return
        suspended = spec.get("suspend", False)
        set_condition(status, "Suspended", suspended, "SuspendedJobs" if suspended else "ResumeJobs")
        in_order = spec.get("startupPolicy", {}).get("startupPolicyOrder") == "InOrder" and not suspended
        for tally in tallies:
            for job in wanted[tally["name"]]:
                await self._keep(job, jobs.get(job["metadata"]["name"]))
            if in_order and tally["ready"] + tally["succeeded"] < len(wanted[tally["name"]]):
                break

    async def _keep(self, wanted, job):
        if job is None:
            await self.call("POST", path(wanted).rpartition("/")[0], wanted)
        elif job["spec"]["suspend"] != wanted["spec"]["suspend"] and not has(job, "Complete"):
            if not wanted["spec"]["suspend"]:
                job = await self._refresh_template(job, wanted["spec"]["template"])
            if "spec" in job:
                job["spec"]["suspend"] = wanted["spec"]["suspend"]
                await self.call("PUT", path(job), job)

    async def _refresh_template(self, job, template):
        """On resuming, a child takes what may have changed in the JobSet's template while it was suspended."""
        if job["status"].pop("startTime", None):
            job = await self.call("PUT", f"{path(job)}/status", job)
        if "spec" in job:
            now = job["spec"]["template"]
            for field in ("labels", "annotations"):
                now["metadata"][field] |= template["metadata"][field]
            mutable = ("nodeSelector", "tolerations", "schedulingGates")
            now["spec"] |= {field: template["spec"][field] for field in mutable if field in template["spec"]}
        return job
