"""A cluster as Kueue leaves it: definitions, webhooks, controller, and work that it has admitted or holds back.

No controller runs. A stand-in answers for the webhooks while the Deployment has replicas, and tests make the decisions.
"""

import base64
import json
import ssl
import threading
from contextlib import contextmanager
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from moorage.rpc.certificates import Certificate
from moorage_k8s.cache import definitions
from tests.support import k8s_objects
from tests.support.commands import eventually
from tests.support.k8s_objects import GPU, get
from tests.support.scene import HOSTNAME

KUEUE = "kueue.x-k8s.io"
NAMESPACE, CONTROLLER = "kueue-system", "kueue-controller-manager"
IN_USE, MANAGED, POD_SET = (f"{KUEUE}/{each}" for each in ("resource-in-use", "managed", "podset"))
GATES = [{"name": f"{KUEUE}/admission"}, {"name": f"{KUEUE}/topology"}]
TOLERATIONS = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
CONFIGURATION = """
apiVersion: config.kueue.x-k8s.io/v1beta2
kind: Configuration
health: {healthProbeBindAddress: ":8081"}
manageJobsWithoutQueueName: true
admissionFairSharing: {usageHalfLifeTime: 168h, usageSamplingInterval: 5m, resourceWeights: {cpu: 0.5}}
"""
_OPEN = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_COHORT_FIELD = {"v1beta1": "cohort", "v1beta2": "cohortName"}
_LABELS = {"app.kubernetes.io/name": "kueue"}


def _converted(item, version):
    spec = item.get("spec", {})
    for name in set(_COHORT_FIELD.values()) & set(spec):
        spec[_COHORT_FIELD[version.rpartition("/")[2]]] = spec.pop(name)
    return item | {"apiVersion": version}


class _Webhooks(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        asked = review.pop("request")
        converted = [_converted(each, asked["desiredAPIVersion"]) for each in asked.get("objects", ())]
        answer = {"result": {"status": "Success"}, "convertedObjects": converted} if converted else {"allowed": True}
        body = json.dumps(review | {"response": answer | {"uid": asked["uid"]}}).encode()
        self.send_response(200 if self.server.is_up() else 503)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _definition(resource, client, stored):
    made = definitions.definition(resource)
    made["metadata"] = {"name": made["metadata"]["name"], "labels": _LABELS}
    made["spec"]["versions"] = [each for each in made["spec"]["versions"] if each["name"] in _COHORT_FIELD]
    if resource == definitions.WORKLOADS:
        made["spec"]["scope"] = "Namespaced"
    if resource.kind == "ClusterQueue":
        made["spec"]["conversion"] = {
            "strategy": "Webhook",
            "webhook": {"clientConfig": client, "conversionReviewVersions": ["v1"]},
        }
        for each in made["spec"]["versions"]:
            fields = dict.fromkeys(("namespaceSelector", "preemption", "admissionScope"), _OPEN)
            fields |= {
                _COHORT_FIELD[each["name"]]: {"type": "string"},
                "resourceGroups": {"type": "array", "items": _OPEN},
            }
            parts = {"spec": {"type": "object", "properties": fields}, "status": _OPEN}
            each |= {
                "storage": each["name"] == stored,
                "schema": {"openAPIV3Schema": {"type": "object", "properties": parts}},
            }
    return made


def _webhooks(kind, client):
    operations = ["CREATE", *["UPDATE"] * (kind == "Validating")]

    def hook(name, group, plural):
        rule = {"apiGroups": [group], "apiVersions": ["*"], "resources": [plural], "operations": operations}
        elsewhere = {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": [NAMESPACE]}
        return {
            "name": f"{kind[0].lower()}{name}.kb.io",
            "clientConfig": client,
            "rules": [rule],
            "namespaceSelector": {"matchExpressions": [elsewhere]},
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }

    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": f"{kind}WebhookConfiguration",
        "metadata": {"name": f"kueue-{kind.lower()}-webhook-configuration"},
        "webhooks": [hook("workload", KUEUE, "workloads"), hook("job", "batch", "jobs"), hook("pod", "", "pods")],
    }


def _controller():
    pod = {"nodeSelector": {"none": "such"}, "containers": [{"name": "manager", "image": "kueue:v0.19.2"}]}
    template = {"metadata": {"labels": _LABELS}, "spec": pod}
    meta = {"namespace": NAMESPACE, "labels": _LABELS}
    return [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}},
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": meta | {"name": CONTROLLER},
            "spec": {"replicas": 2, "selector": {"matchLabels": _LABELS}, "template": template},
        },
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": meta | {"name": "kueue-manager-config"},
            "data": {"controller_manager_config.yaml": CONFIGURATION},
        },
    ]


def _condition(kind, reason="", message="", at="2026-01-01T00:00:00Z"):
    return {"type": kind, "status": "True", "reason": reason or kind, "message": message, "lastTransitionTime": at}


def owner_reference(item):
    return {key: item[key] for key in ("apiVersion", "kind")} | {key: item["metadata"][key] for key in ("name", "uid")}


class Kueue:
    def __init__(self, cluster, client):
        self.cluster = cluster
        kinds = [*(each for each in definitions.RESOURCES if each.group == KUEUE), definitions.WORKLOADS]
        self.create(*_controller(), *(_definition(each, client, "v1beta1") for each in kinds))
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        # This queue stays stored as an older release wrote it.
        scope = {"admissionMode": "UsageBasedAdmissionFairSharing"}
        rules = {"preemption": {"withinClusterQueue": "LowerPriority"}, "admissionScope": scope}
        flavor, _, local = k8s_objects.queues()
        queues = [flavor, k8s_objects.cluster_queue(cohort="all", **rules)]
        for each in queues:
            each["metadata"]["finalizers"] = [IN_USE]
        self.create(*queues, local)
        upgraded = _definition(next(each for each in kinds if each.kind == "ClusterQueue"), client, "v1beta2")
        k8s_objects.patch(cluster, "crd", upgraded["metadata"]["name"], {"spec": upgraded["spec"]})
        self.create(_webhooks("Mutating", client), _webhooks("Validating", client))

    def create(self, *items):
        """Returns the last, as it is stored."""
        return [k8s_objects.create(self.cluster, each) for each in items][-1]

    def scale(self, replicas):
        k8s_objects.patch(self.cluster, "deployment", CONTROLLER, {"spec": {"replicas": replicas}}, "-n", NAMESPACE)

    def workload(self, name, owners, template, count, pod_set="main", annotations=None, **spec):
        meta = {"name": name, "ownerReferences": owners, "finalizers": [IN_USE], "annotations": annotations or {}}
        pod_sets = [{"name": pod_set, "count": count, "template": template}]
        made = k8s_objects.kueue("Workload", name, {"queueName": "team", "podSets": pod_sets} | spec, "v1beta2")
        return self.create(made | {"metadata": meta})

    def set_status(self, name, *conditions, admitted=False, count=0):
        pod_set = get(self.cluster, "workload", name)["spec"]["podSets"][0]
        given = {"name": pod_set["name"], "count": count or pod_set["count"], "flavors": {GPU: "gpu"}}
        admission = {"clusterQueue": "gpus", "podSetAssignments": [given]} if admitted else None
        held = [_condition("QuotaReserved"), _condition("Admitted")] * admitted
        status = {"admission": admission, "conditions": [*held, *conditions]}
        k8s_objects.patch(self.cluster, "workload", name, {"status": status}, "--subresource=status")

    def submit(self, manifest, **spec):
        job = self.create(manifest | {"spec": manifest["spec"] | {"suspend": True}})
        owners = [owner_reference(job) | {"controller": True}]
        name, template = job["metadata"]["name"], {"spec": job["spec"]["template"]["spec"]}
        return self.workload(f"job-{name}", owners, template, job["spec"]["parallelism"], **spec)

    def start(self, name, *nodes, gate=f"{KUEUE}/topology", count=0):
        """As with topology-aware scheduling, the pods are made gated, and then let through to a node each."""
        self.set_status(f"job-{name}", admitted=True, count=count)
        meta = {"labels": {POD_SET: "main"}, "annotations": {f"{KUEUE}/workload": f"job-{name}"}}
        template = {"metadata": meta, "spec": {"tolerations": TOLERATIONS, "schedulingGates": [{"name": gate}]}}
        k8s_objects.patch(self.cluster, "job", name, {"spec": {"suspend": False, "template": template}})
        pods = eventually(lambda: len(found := self.pods(f"job-name={name}")) >= len(nodes) and found)
        self._let_through(pods, nodes)

    def submit_group(self, name, size, gpus):
        pods = []
        for index in range(size):
            pod = k8s_objects.pod(f"{name}-{index}", gpus, schedulingGates=GATES)
            marks = {MANAGED: "true", f"{KUEUE}/pod-group-name": name, f"{KUEUE}/pod-group-pod-index": str(index)}
            pod["metadata"]["labels"] |= marks
            pod["metadata"]["annotations"] |= {
                f"{KUEUE}/pod-group-total-count": str(size),
                f"{KUEUE}/role-hash": "f00d",
            }
            pod["metadata"]["finalizers"] = [MANAGED]
            pods.append(self.create(pod))
        template = {"spec": k8s_objects.pod(gpus=gpus)["spec"]}
        self.workload(
            name, list(map(owner_reference, pods)), template, size, "f00d", {f"{KUEUE}/is-group-workload": "true"}
        )

    def start_group(self, name, *nodes):
        self.set_status(name, admitted=True)
        self._let_through(self.pods(f"{KUEUE}/pod-group-name={name}"), nodes)

    def _let_through(self, pods, nodes):
        for pod, node in zip(pods, nodes, strict=False):
            tolerations = list(
                {each.get("key"): each for each in (*pod["spec"].get("tolerations", ()), *TOLERATIONS)}.values()
            )
            spec = {"nodeSelector": {HOSTNAME: node}, "schedulingGates": None, "tolerations": tolerations}
            k8s_objects.patch(self.cluster, "pod", pod["metadata"]["name"], {"spec": spec})
        names = {pod["metadata"]["name"] for pod in pods[: len(nodes)]}
        eventually(lambda: names <= {name for name, _ in self.running()})

    def preempt(self, names, by):
        message = f"Preempted to accommodate a workload (UID: {by['metadata']['uid']}, JobUID: UNKNOWN) due to priority"
        eviction = _condition("Evicted", "Preempted", message)
        given = {name: get(self.cluster, "workload", f"job-{name}") for name in names}
        for each in given.values():
            each["status"]["conditions"].append(eviction)
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(given.values())})
        self.cluster.kubectl("replace", "--subresource=status", "-f", "-", stdin=listed)
        for name in names:
            k8s_objects.patch(self.cluster, "job", name, {"spec": {"suspend": True}})
            eventually(lambda name=name: not self.pods(f"job-name={name}"))
            self.set_status(f"job-{name}", eviction)

    def requeue_after_timeout(self, name, at):
        self.set_status(f"job-{name}", _condition("Evicted", "PodsReadyTimeout", at=at))

    def pods(self, selector=""):
        return sorted(get(self.cluster, "pods", "-l", selector)["items"], key=lambda pod: pod["metadata"]["name"])

    def running(self):
        """The name and uid of each pod that runs and has not been told to go."""
        staying = (pod for pod in self.pods() if "deletionTimestamp" not in pod["metadata"])
        return {
            (pod["metadata"]["name"], pod["metadata"]["uid"]) for pod in staying if pod["status"]["phase"] == "Running"
        }

    def state(self):
        """All that a takeover may touch, less what the API server and its controllers keep."""
        kinds = "crd,mutatingwebhookconfigurations,validatingwebhookconfigurations,deployments,jobs,pods"
        items = get(self.cluster, f"{kinds},clusterqueues,resourceflavors,localqueues,workloads", "-A")["items"]
        state = {}
        for item in map(deepcopy, items):
            meta = item["metadata"]
            if not (
                meta["name"].endswith("moorage.dev") or (item["kind"], meta.get("namespace")) == ("Pod", NAMESPACE)
            ):
                marks = {key: meta.get(key) or None for key in ("labels", "annotations", "finalizers")}
                status = item.get("status") if item["kind"] == "Workload" else None
                state[item["kind"], meta["name"]] = marks, item.get("spec"), item.get("webhooks"), status
        return state


@contextmanager
def kueue_in(cluster, folder):
    certificate = Certificate("kueue")
    (folder / "kueue.pem").write_text(certificate.pem + certificate.key_pem)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "kueue.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Webhooks) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        path = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/{CONTROLLER}"
        server.is_up = lambda: json.loads(cluster.read(path))["spec"]["replicas"] > 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        client = {
            "url": f"https://127.0.0.1:{server.server_port}/",
            "caBundle": base64.b64encode(certificate.pem.encode()).decode(),
        }
        try:
            yield Kueue(cluster, client)
        finally:
            server.shutdown()
