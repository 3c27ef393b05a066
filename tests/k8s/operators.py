"""Stand-ins for the controllers of Ray, Kubeflow, AppWrapper, Spark and LeaderWorkerSet, and for a kind of one's own.

Each makes, labels and deletes what its controller does, in the same order, and keeps the status that Moorage reads.
None makes Services or calls a pod. A RayJob ends with its submitter, and LeaderWorkerSet's pods have no StatefulSets.
"""

import copy
import hashlib
import json
import time
from contextlib import suppress

from moorage.model.errors import MoorageError
from moorage_k8s.kinds import INTEGRATIONS
from tests.k8s import jobset_controller
from tests.k8s.stand_ins import OPEN, StandIn, has, set_condition
from tests.support.k8s_objects import apply
from tests.support.waiting import eventually

KUBEFLOW, LWS = "training.kubeflow.org/", "leaderworkerset.sigs.k8s.io/"
# By kind: its API version and its plural.
RESOURCES = {
    **{
        name: (f"{each.resource.group}/{each.resource.versions[0]}", each.resource.plural)
        for name, each in INTEGRATIONS.items()
    },
    "ClusterTrainingRuntime": ("trainer.kubeflow.org/v1alpha1", "clustertrainingruntimes"),
    "RenderJob": ("example.com/v1", "renderjobs"),
    "Pod": ("v1", "pods"),
}


def definition(kind):
    (group, version), plural = RESOURCES[kind][0].split("/"), RESOURCES[kind][1]
    served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
    spec = {
        "group": group,
        "scope": "Cluster" if kind.startswith("Cluster") else "Namespaced",
        "names": {"plural": plural, "kind": kind},
        "versions": [served | {"schema": {"openAPIV3Schema": OPEN}}],
    }
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    approval = {"api-approved.kubernetes.io": "unapproved, a stand-in"}
    return head | {"metadata": {"name": f"{plural}.{group}", "annotations": approval}, "spec": spec}


def define(cluster, *kinds):
    apply(cluster, *(jobset_controller.DEFINITION if each == "JobSet" else definition(each) for each in kinds))


def once_accepted(cluster, *items, flags=()):
    """A mutating policy refuses a new kind until the API server has read its schema, some seconds later."""

    def accepted():
        with suppress(MoorageError):
            return apply(cluster, *items, flags=flags)

    with suppress(AssertionError, TimeoutError):
        return eventually(accepted)
    return apply(cluster, *items, flags=flags)


def path(kind, name=""):
    version, plural = RESOURCES[kind]
    scope = "" if kind.startswith("Cluster") else "/namespaces/default"
    return f"/{'apis' if '/' in version else 'api'}/{version}{scope}/{plural}/{name}".rstrip("/")


def made(kind, name, owner, template, labels=None):
    item = {"apiVersion": RESOURCES[kind][0], "kind": kind, **copy.deepcopy(template)}
    meta, own = item.setdefault("metadata", {}), owner["metadata"]
    reference = {
        "apiVersion": RESOURCES[owner["kind"]][0],
        "kind": owner["kind"],
        "name": own["name"],
        "uid": own["uid"],
    }
    meta |= {"name": name, "ownerReferences": [reference | {"controller": True}]}
    meta["labels"] = meta.get("labels", {}) | {key: str(value) for key, value in (labels or {}).items()}
    return item


def phase(item):
    return (item or {}).get("status", {}).get("phase")


def now():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


class Operator(StandIn):
    """`wanted` gives an object's children, given those that it has by name, and updates its status."""

    kind, makes = "", ("Pod",)

    async def items(self, kind):
        return [each | {"kind": kind} for each in (await self.call("GET", path(kind))).get("items", ())]

    async def round(self):
        owners = [each for each in await self.items(self.kind) if "deletionTimestamp" not in each["metadata"]]
        children = [each for kind in self.makes if owners for each in await self.items(kind)]
        for item in owners:
            own = {each["metadata"]["name"]: each for each in children if self.is_of(each, item)}
            status = copy.deepcopy(item.get("status", {}))
            wanted = {each["metadata"]["name"]: each for each in await self.wanted(item, own, status)}
            for name in own.keys() - wanted.keys():
                await self.call("DELETE", path(own[name]["kind"], name), {"propagationPolicy": "Background"})
            for name, each in wanted.items():
                await self.keep(each, own.get(name))
            if status != item.get("status", {}):
                await self.call("PUT", f"{path(self.kind, item['metadata']['name'])}/status", item | {"status": status})

    def is_of(self, child, item):
        return any(each["uid"] == item["metadata"]["uid"] for each in child["metadata"].get("ownerReferences", ()))

    async def keep(self, wanted, child):
        if child is None:
            await self.call("POST", path(wanted["kind"]), wanted)


class TrainingOperator(Operator):
    def pods(self, item, role, spec, first=0):
        name = item["metadata"]["name"]
        for index in range(spec.get("replicas", 1)):
            labels = {f"{KUBEFLOW}job-name": name, f"{KUBEFLOW}replica-index": index + first}
            yield made(
                "Pod", f"{name}-{role}-{index}", item, spec["template"], labels | {f"{KUBEFLOW}replica-type": role}
            )

    def after_its_end(self, item, own):
        cleans = item["spec"].get("runPolicy", {}).get("cleanPodPolicy", "None") != "None"
        return [each for each in own.values() if not (cleans and phase(each) == "Running")]

    async def wanted(self, item, own, status):
        (roles,) = (value for key, value in item["spec"].items() if key.endswith("ReplicaSpecs"))
        pods = [pod for role, spec in roles.items() for pod in self.pods(item, role.lower(), spec)]
        if phase(own.get(pods[0]["metadata"]["name"])) == "Succeeded":
            set_condition(status, "Succeeded", True, "JobSucceeded")
            status.setdefault("completionTime", now())
        suspended = item["spec"].get("runPolicy", {}).get("suspend", False)
        failed = {
            name for name, each in own.items() if phase(each) == "Failed" or "deletionTimestamp" in each["metadata"]
        }
        policies = {each.get("restartPolicy", "Never") for each in roles.values()}
        goes_on = {"TFJob": item["spec"].get("enableDynamicWorker"), "XGBoostJob": policies == {"ExitCode"}}
        if failed and not (suspended or goes_on.get(self.kind, "Never" not in policies) or "completionTime" in status):
            set_condition(status, "Failed", True, "JobFailed")
        if has({"status": status}, "Succeeded") or has({"status": status}, "Failed"):
            return self.after_its_end(item, own)
        set_condition(status, "Suspended", suspended, "JobSuspended")
        return [] if suspended else [each for each in pods if each["metadata"]["name"] not in failed]


class MpiOperator(TrainingOperator):
    kind, makes = "MPIJob", ("Pod", "Job")

    async def wanted(self, item, own, status):
        spec, name = item["spec"], f"{item['metadata']['name']}-launcher"
        if name in own and has(own[name], "Complete"):
            set_condition(status, "Succeeded", True, "MPIJobSucceeded")
            status.setdefault("completionTime", now())
            return self.after_its_end(item, own)
        suspended = spec.get("runPolicy", {}).get("suspend", False)
        set_condition(status, "Suspended", suspended, "MPIJobSuspended")
        first = int(spec.get("runLauncherAsWorker", False))
        workers = [] if suspended else list(self.pods(item, "worker", spec["mpiReplicaSpecs"]["Worker"], first))
        # While it is suspended it has no workers to wait for, so the launcher is made then, suspended too.
        ready = all(phase(own.get(each["metadata"]["name"])) == "Running" for each in workers)
        template = copy.deepcopy(spec["mpiReplicaSpecs"]["Launcher"]["template"])
        template["spec"]["restartPolicy"] = "OnFailure"
        launcher = made("Job", name, item, {"spec": {"suspend": suspended, "template": template}})
        is_due = name in own or ready or spec.get("launcherCreationPolicy") != "WaitForWorkersReady"
        return [*workers, launcher] if is_due else workers

    async def keep(self, wanted, child):
        await super().keep(wanted, child)
        if child and child["kind"] == "Job" and child["spec"]["suspend"] != wanted["spec"]["suspend"]:
            url, marks = path("Job", child["metadata"]["name"]), wanted["spec"]["template"].get("metadata", {})
            if not wanted["spec"]["suspend"] and child["status"].pop("startTime", None):
                await self.call("PUT", f"{url}/status", child)
                return
            for field, values in {} if wanted["spec"]["suspend"] else marks.items():
                child["spec"]["template"]["metadata"].setdefault(field, {}).update(values)
            child["spec"]["suspend"] = wanted["spec"]["suspend"]
            await self.call("PUT", url, child)


class RayClusterOperator(Operator):
    kind = "RayCluster"

    async def wanted(self, item, own, status):
        spec, name = item["spec"], item["metadata"]["name"]
        set_condition(status, "RayClusterSuspending", bool(spec.get("suspend") and own), "RayClusterSuspending")
        set_condition(status, "RayClusterSuspended", bool(spec.get("suspend") and not own), "RayClusterSuspended")
        pods = [made("Pod", f"{name}-head", item, spec["headGroupSpec"]["template"], {"ray.io/node-type": "head"})]
        for group in spec.get("workerGroupSpecs", ()):
            replicas = max(group["replicas"], group.get("minReplicas", 0))
            for replica, host in ((r, h) for r in range(replicas) for h in range(group.get("numOfHosts", 1))):
                labels = {"ray.io/worker-group-replica-index": replica, "ray.io/replica-host-index": host}
                # Their names are random, and say nothing of their order.
                suffix = hashlib.sha1(f"{replica}/{host}".encode()).hexdigest()[:5]
                pods.append(
                    made("Pod", f"{name}-{group['groupName']}-worker-{suffix}", item, group["template"], labels)
                )
                requests = {"cpu": "200m", "memory": "256Mi"}
                init = {"name": "wait-gcs-ready", "image": "ray", "resources": {"requests": requests}}
                pods[-1]["spec"]["initContainers"] = [init]
        running = all(phase(own.get(each["metadata"]["name"])) == "Running" for each in pods)
        status["state"] = "ready" if running else ""
        # A replica of several hosts that has lost one is deleted whole.
        whole = {replica_of(each) for each in pods} - {replica_of(e) for e in pods if e["metadata"]["name"] not in own}
        broken = {replica_of(each) for each in own.values()} - whole
        return [] if spec.get("suspend") else [each for each in pods if replica_of(each) not in broken]


def replica_of(pod):
    name, labels = pod["metadata"]["name"], pod["metadata"]["labels"]
    return name.rpartition("-")[0], labels.get("ray.io/worker-group-replica-index")


def ray_cluster_of(item, name, spec):
    inherited = {key: item["metadata"].get(key, {}) for key in ("labels", "annotations")}
    return made("RayCluster", name, item, {"metadata": inherited, "spec": spec})


class RayJobOperator(Operator):
    kind, makes = "RayJob", ("RayCluster", "Job")

    async def wanted(self, item, own, status):
        spec, name = item["spec"], item["metadata"]["name"]
        if status.get("jobDeploymentStatus") == "Complete" or (name in own and has(own[name], "Complete")):
            status |= {
                "jobDeploymentStatus": "Complete",
                "jobStatus": "SUCCEEDED",
                "endTime": status.get("endTime", now()),
            }
            return [each for each in own.values() if each["kind"] == "Job"]
        if spec.get("suspend"):
            status |= {"jobDeploymentStatus": "Suspending" if own else "Suspended", "rayClusterName": ""}
            return []
        cluster = status["rayClusterName"] = status.get("rayClusterName") or f"{name}-{item['metadata']['generation']}"
        started = name in own or own.get(cluster, {}).get("status", {}).get("state") == "ready"
        status["jobDeploymentStatus"] = "Running" if started else "Initializing"
        submitter = made("Job", name, item, {"spec": {"template": spec.get("submitterPodTemplate")}})
        return [ray_cluster_of(item, cluster, spec["rayClusterSpec"]), *([submitter] if started else [])]


class RayServiceOperator(Operator):
    kind, makes = "RayService", ("RayCluster",)

    async def wanted(self, item, own, status):
        spec, suspended = item["spec"]["rayClusterConfig"], item["spec"].get("suspend", False)
        set_condition(status, "Suspending", suspended and bool(own), "SuspendInProgress")
        set_condition(status, "Suspended", suspended and not own, "SuspendComplete")
        name = f"{item['metadata']['name']}-{hashlib.sha1(json.dumps(spec).encode()).hexdigest()[:5]}"
        active = status.get("activeServiceStatus", {}).get("rayClusterName", "")
        active = "" if suspended else name if own.get(name, {}).get("status", {}).get("state") == "ready" else active
        status["activeServiceStatus"] = {"rayClusterName": active}
        status["pendingServiceStatus"] = {"rayClusterName": "" if suspended or active == name else name}
        return [] if suspended else [*([own[active]] if active in own else []), ray_cluster_of(item, name, spec)]


class Trainer(Operator):
    kind, makes = "TrainJob", ("JobSet",)

    async def wanted(self, item, own, status):
        spec, name = item["spec"], item["metadata"]["name"]
        runtime = await self.call("GET", path("ClusterTrainingRuntime", spec["runtimeRef"]["name"]))
        if not runtime:
            return []
        jobset, count = runtime["spec"]["template"], spec["trainer"]["numNodes"]
        (job,) = (each["template"]["spec"] for each in jobset["spec"]["replicatedJobs"])
        job |= {"parallelism": count, "completions": count}
        job["template"]["spec"]["containers"][0]["resources"] = spec["trainer"]["resourcesPerNode"]
        for patch in spec.get("runtimePatches", ()):
            assert "time" in patch, "the webhook would add one, and so respell the quantities of spec.trainer"
            for each in patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]:
                for field, values in each["template"]["spec"]["template"]["metadata"].items():
                    job["template"]["metadata"].setdefault(field, {}).update(values)
        jobset["spec"]["suspend"] = spec.get("suspend", False)
        set_condition(status, "Suspended", spec.get("suspend", False), "Suspended")
        set_condition(status, "Complete", name in own and has(own[name], "Completed"), "AllJobsCompleted")
        return [made("JobSet", name, item, jobset)]

    async def keep(self, wanted, child):
        await super().keep(wanted, child)
        if child and child["spec"]["suspend"] != wanted["spec"]["suspend"]:
            await self.call("PUT", path("JobSet", child["metadata"]["name"]), child | {"spec": wanted["spec"]})


class AppWrapperController(Operator):
    kind, makes = "AppWrapper", ("Job",)

    async def wanted(self, item, own, status):
        (component,) = item["spec"]["components"]
        wrapped = copy.deepcopy(component["template"])
        status["componentStatus"] = [
            {"podSets": [{"path": "template.spec.template", "replicas": wrapped["spec"]["parallelism"]}]}
        ]
        if status.get("phase") == "Succeeded" or any(has(each, "Complete") for each in own.values()):
            status["phase"] = "Succeeded"
            return own.values()
        if item["spec"].get("suspend"):
            status["phase"] = "Suspending" if own else "Suspended"
            return []
        status["phase"] = "Running"
        for field, values in next(iter(component.get("podSetInfos", ())), {}).items():
            wrapped["spec"]["template"].setdefault("metadata", {}).setdefault(field, {}).update(values)
        return [made("Job", wrapped["metadata"]["name"], item, wrapped)]


class SparkOperator(Operator):
    """It also does what the driver does: once that runs, it makes the executors, and owns them."""

    kind = "SparkApplication"

    def is_of(self, child, item):
        return child["metadata"].get("labels", {}).get("sparkoperator.k8s.io/app-name") == item["metadata"]["name"]

    def pod(self, item, role, name, owner):
        own = item["spec"][role]
        heap_mib = int(own["memory"].removesuffix("g")) * 1024
        resources = {"requests": {"cpu": own["cores"], "memory": f"{heap_mib + max(384, int(heap_mib * 0.4))}Mi"}}
        resources["limits"] = {own["gpu"]["name"]: own["gpu"]["quantity"]} if "gpu" in own else {}
        spec = {"restartPolicy": "Never", "containers": [{"name": role, "image": "spark", "resources": resources}]}
        template = {"metadata": {key: own.get(key, {}) for key in ("labels", "annotations")}, "spec": spec}
        return made("Pod", name, owner, template, {"sparkoperator.k8s.io/app-name": item["metadata"]["name"]})

    async def wanted(self, item, own, status):
        name = f"{item['metadata']['name']}-driver"
        if phase(own.get(name)) == "Succeeded":
            status |= {
                "applicationState": {"state": "COMPLETED"},
                "terminationTime": status.get("terminationTime", now()),
            }
            return [own[name]]
        if item["spec"].get("suspend"):
            status["applicationState"] = {"state": "SUSPENDING" if own else "SUSPENDED"}
            return []
        runs = phase(own.get(name)) == "Running"
        status["applicationState"] = {"state": "RUNNING" if runs else "SUBMITTED"}
        numbers = range(1, item["spec"]["executor"]["instances"] + 1) if runs else ()
        executors = (self.pod(item, "executor", f"{item['metadata']['name']}-exec-{n}", own[name]) for n in numbers)
        return [self.pod(item, "driver", name, item), *executors]


class LeaderWorkerSetController(Operator):
    """It replaces one group at a time, from the last, and makes a group again if it loses a worker."""

    kind = "LeaderWorkerSet"

    def __init__(self, session):
        super().__init__(session)
        self._revisions, self._leaders_with_workers = {}, set()

    def group(self, item, index, revision, own):
        spec, name, meta = self._revisions[revision], f"{item['metadata']['name']}-{index}", item["metadata"]
        labels = {f"{LWS}name": meta["name"], f"{LWS}group-index": index, f"{LWS}template-revision-hash": revision}
        first = spec.get("leaderTemplate", spec["workerTemplate"])
        pods = [made("Pod", name, item, first, labels | {f"{LWS}worker-index": 0})]
        level, leader = meta.get("annotations", {}).get(f"{LWS}exclusive-topology"), own.get(name)
        waits = level and not (leader and leader["spec"].get("nodeName"))
        if leader and not waits and (item["spec"].get("startupPolicy") != "LeaderReady" or phase(leader) == "Running"):
            workers = ((f"{name}-{n}", labels | {f"{LWS}worker-index": n}) for n in range(1, spec["size"]))
            pods += (made("Pod", each, item, spec["workerTemplate"], marks) for each, marks in workers)
        for pod in pods:
            pod["metadata"].setdefault("annotations", {})[f"{LWS}size"] = str(spec["size"])
        for pod in pods if level else ():
            key = {"key": f"{LWS}group-key", "operator": "In", "values": [name]}
            others = [{"key": key["key"], "operator": "Exists"}, key | {"operator": "NotIn"}]
            pod["metadata"]["labels"][key["key"]] = name
            pod["metadata"].setdefault("annotations", {})[f"{LWS}exclusive-topology"] = level
            pod["spec"]["affinity"] = {
                side: {
                    "requiredDuringSchedulingIgnoredDuringExecution": [
                        {"topologyKey": level, "labelSelector": {"matchExpressions": rules}}
                    ]
                }
                for side, rules in (("podAffinity", [key]), ("podAntiAffinity", others))
            }
        return pods

    def is_broken(self, pods, own):
        leader, *workers = (own.get(each["metadata"]["name"]) for each in pods)
        if leader and workers and all(workers):
            self._leaders_with_workers.add(leader["metadata"]["uid"])
        going = any(each and "deletionTimestamp" in each["metadata"] for each in (leader, *workers))
        return going or (leader and leader["metadata"]["uid"] in self._leaders_with_workers and not all(workers))

    async def wanted(self, item, own, status):
        template, wanted, may_roll = item["spec"]["leaderWorkerTemplate"], [], True
        newest = hashlib.sha1(json.dumps(template).encode()).hexdigest()[:8]
        self._revisions[newest] = template
        status["replicas"] = item["spec"].get("replicas", 1)
        for index in reversed(range(status["replicas"])):
            name = f"{item['metadata']['name']}-{index}"
            revision = own[name]["metadata"]["labels"][f"{LWS}template-revision-hash"] if name in own else newest
            pods = self.group(item, index, revision, own)
            is_left_over = name not in own and any(each.startswith(f"{name}-") for each in own)
            if not (is_left_over or self.is_broken(pods, own) or (may_roll and revision != newest)):
                wanted += pods
            running = [phase(own.get(each["metadata"]["name"])) == "Running" for each in pods]
            may_roll = may_roll and revision == newest and sum(running) == template["size"]
        return wanted


class RenderJobController(Operator):
    kind = "RenderJob"

    async def wanted(self, item, own, status):
        workers, paused = item["spec"]["workers"], item["spec"].get("runPolicy", {}).get("paused", False)
        set_condition(status, "Paused", paused, "Paused")
        set_condition(
            status, "Rendered", bool(own) and all(phase(each) == "Succeeded" for each in own.values()), "Done"
        )
        names = (f"{item['metadata']['name']}-{n}" for n in range(0 if paused else workers["replicas"]))
        return [made("Pod", name, item, workers["template"], {"example.com/index": n}) for n, name in enumerate(names)]


# By kind: the stand-ins that its work needs.
CONTROLLERS = {
    **{
        kind: [type(kind, (TrainingOperator,), {"kind": kind})]
        for kind in ("PyTorchJob", "TFJob", "XGBoostJob", "PaddleJob", "JAXJob")
    },
    "MPIJob": [MpiOperator],
    "RayCluster": [RayClusterOperator],
    "RayJob": [RayJobOperator, RayClusterOperator],
    "RayService": [RayServiceOperator, RayClusterOperator],
    "JobSet": [jobset_controller.Controller],
    "TrainJob": [Trainer, jobset_controller.Controller],
    "AppWrapper": [AppWrapperController],
    "SparkApplication": [SparkOperator],
    "LeaderWorkerSet": [LeaderWorkerSetController],
    "RenderJob": [RenderJobController],
}
