"""Manifests for the adapter's tests, with defaults filled in."""

import argparse
import json
from urllib.parse import urlencode

GPU = "nvidia.com/gpu"
QUEUE_NAME = "kueue.x-k8s.io/queue-name"


def job(name="train", pods=2, gpus=8, *, queue="team", run_s=None, stop_s=0, exit_code=0, **spec):
    script = {"run-seconds": run_s or 3600, "stop-seconds": stop_s, "exit-code": exit_code}
    container = {"name": "main", "image": "trainer", "resources": {"limits": {GPU: str(gpus)}}}
    template = {
        "metadata": {"annotations": {f"sandbox.moorage.dev/{key}": str(value) for key, value in script.items()}},
        "spec": {"restartPolicy": "Never", "containers": [container]},
    }
    defaults = {"parallelism": pods, "completions": pods, "completionMode": "Indexed", "backoffLimit": 0}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": "default", "labels": {QUEUE_NAME: queue} if queue else {}},
        "spec": defaults | {"template": template} | spec,
    }


def jobset(name="train", replicated=None, *, queue="team", **spec):
    """`replicated` maps the name of each replicated Job to its replicas and a `job()`."""
    jobs = [
        {"name": each, "replicas": replicas, "template": {"spec": manifest["spec"]}}
        for each, (replicas, manifest) in (replicated or {"workers": (2, job())}).items()
    ]
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": job(name, queue=queue)["metadata"],
        "spec": {"replicatedJobs": jobs} | spec,
    }


def pod(name="solo", gpus=8, *, queue="team", run_s=None, stop_s=0, exit_code=0, **spec):
    made = job(name, gpus=gpus, queue=queue, run_s=run_s, stop_s=stop_s, exit_code=exit_code)
    template = made["spec"]["template"]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": made["metadata"] | template["metadata"],
        "spec": template["spec"] | spec,
    }


def deployment(name="serve", replicas=2, gpus=8, *, queue="team", kind="Deployment", **spec):
    """Or, by `kind`, a StatefulSet."""
    made = job(name, gpus=gpus, queue=queue)
    template = made["spec"]["template"]
    template["metadata"]["labels"] = {"app": name}
    template["spec"]["restartPolicy"] = "Always"
    defaults = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": made["metadata"], "spec": defaults | spec}


def kueue(kind, name, spec, version="v1beta1"):
    return {"apiVersion": f"kueue.x-k8s.io/{version}", "kind": kind, "metadata": {"name": name}, "spec": spec}


def native(kind, name, **spec):
    return {"apiVersion": "moorage.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def labelled(manifest, labels):
    manifest["metadata"]["labels"] |= labels
    return manifest


def cluster_queue(name="gpus", quota=1000, **spec):
    flavors = [{"name": "gpu", "resources": [{"name": GPU, "nominalQuota": quota}]}]
    groups = [{"coveredResources": [GPU], "flavors": flavors}]
    return kueue("ClusterQueue", name, {"namespaceSelector": {}, "resourceGroups": groups} | spec)


def queues():
    flavor = {
        "nodeLabels": {"cloud.google.com/gke-nodepool": "gpu-pool"},
        "tolerations": [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}],
    }
    return [
        kueue("ResourceFlavor", "gpu", flavor),
        cluster_queue(),
        kueue("LocalQueue", "team", {"clusterQueue": "gpus"}),
    ]


def apply(cluster, *items, flags=()):
    listed = {"apiVersion": "v1", "kind": "List", "items": items}
    return cluster.kubectl("apply", "-f", "-", *flags, stdin=json.dumps(listed))


_POLLED = {
    "pod": "/api/v1",
    "event": "/api/v1",
    "node": "/api/v1",
    "job": "/apis/batch/v1",
    "jobset": "/apis/jobset.x-k8s.io/v1alpha2",
}
_GET = argparse.ArgumentParser()
for words in (["kind"], ["-l", "--selector"], ["--field-selector"], ["-n"]):
    _GET.add_argument(*words)
_GET.add_argument("name", nargs="?", default="")
_GET.add_argument("-A", action="store_true")


def get(cluster, *what):
    """As `kubectl get`. The kinds that tests poll are read directly, as starting kubectl takes a tenth of a second."""
    asked, rest = _GET.parse_known_args(what)
    if rest or (kind := asked.kind.removesuffix("s")) not in _POLLED:
        return json.loads(cluster.kubectl("get", *what, "-o", "json"))
    scope = "" if asked.A or kind == "node" else f"/namespaces/{asked.n or 'default'}"
    query = urlencode({"labelSelector": asked.selector or "", "fieldSelector": asked.field_selector or ""})
    return json.loads(cluster.read(f"{_POLLED[kind]}{scope}/{kind}s/{asked.name}".rstrip("/") + f"?{query}"))


def patch(cluster, kind, name, change, *flags):
    cluster.kubectl("patch", kind, name, "--type=merge", "-p", json.dumps(change), *flags)
