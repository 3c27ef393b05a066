"""Manifests for the adapter's tests, with defaults filled in, and kubectl's commonest verbs for them."""

import json
import time
from contextlib import suppress

from tests.support import api_calls
from tests.support.api_calls import NeedsKubectl

GPU = "nvidia.com/gpu"
QUEUE_NAME = "kueue.x-k8s.io/queue-name"
# Each kind has a watch of its own. As kubectl's start would, a pause lets the last write arrive before the next.
_WATCH_LAG_S = 0.08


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
    """As `kubectl apply`."""
    time.sleep(_WATCH_LAG_S)
    lines, rest = [], list(items)
    with suppress(NeedsKubectl):
        while rest:
            lines.append(api_calls.apply_new(cluster, rest[0], *flags))
            del rest[0]
    if rest:
        listed = {"apiVersion": "v1", "kind": "List", "items": rest}
        lines.append(cluster.kubectl("apply", "-f", "-", *flags, stdin=json.dumps(listed)))
    return "".join(lines)


def create(cluster, item, *flags):
    """As `kubectl create -o json`."""
    with suppress(NeedsKubectl):
        return api_calls.create(cluster, item, *flags)
    return json.loads(cluster.kubectl("create", "-o=json", "-f", "-", *flags, stdin=json.dumps(item)))


def get(cluster, *what):
    """As `kubectl get -o json`."""
    with suppress(NeedsKubectl):
        return api_calls.get(cluster, *what)
    return json.loads(cluster.kubectl("get", *what, "-o", "json"))


def patch(cluster, kind, name, change, *flags):
    """As `kubectl patch`, with a merge patch unless the flags give a type."""
    time.sleep(_WATCH_LAG_S)
    try:
        api_calls.patch(cluster, kind, name, change, *flags)
    except NeedsKubectl:
        cluster.kubectl("patch", kind, name, "--type=merge", "-p", json.dumps(change), *flags)


def delete_all(cluster, kinds):
    """From the default namespace, with no grace period and without waiting."""
    try:
        api_calls.delete_all(cluster, kinds)
    except NeedsKubectl:
        cluster.kubectl("delete", kinds, "--all", "--force", "--grace-period=0", "--wait=false")
