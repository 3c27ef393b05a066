"""Creates GKE-style Jobs with kubectl, and reads where their pods really are."""

import json

from moorage_cli.demos.examples import example_jobs
from tests.support.commands import eventually
from tests.support.k8s_objects import get

RANK = "batch.kubernetes.io/job-completion-index"
UNTIL_DELETED = 3600


def job(pods, gpus=8, run_seconds=0, **topology):
    """The first example Job, resized. `topology` is required=LEVEL or preferred=LEVEL."""
    manifest = example_jobs(run_seconds)[0]
    manifest["spec"] |= {"parallelism": pods, "completions": pods}
    template = manifest["spec"]["template"]
    kept = {key: value for key, value in template["metadata"]["annotations"].items() if "podset" not in key}
    asked = {f"kueue.x-k8s.io/podset-{how}-topology": level for how, level in topology.items()}
    template["metadata"]["annotations"] = kept | asked
    template["spec"]["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": gpus}}
    return manifest


def create(cluster, *manifests):
    listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
    return [name.partition("/")[2] for name in cluster.kubectl("create", "-f-", "-oname", stdin=listing).split()]


def items(cluster, *what):
    return get(cluster, *what)["items"]


def pods_of(cluster, name):
    return items(cluster, "pods", f"--selector=batch.kubernetes.io/job-name={name}")


def nodes_by_rank(cluster, name):
    pods = sorted(pods_of(cluster, name), key=lambda pod: int(pod["metadata"]["annotations"][RANK]))
    return [pod["spec"].get("nodeName") for pod in pods]


def status_once(client, name, condition):
    def check():
        return next((w.status for w in client.workloads() if w.spec.name == name and condition(w.status)), None)

    return eventually(check)


def reaches(client, name, state):
    return status_once(client, name, lambda status: status.state.name == state)


def planned_nodes(client, name):
    """From the history, since a rank that finishes early leaves the workload's own list."""
    history = client.history(client.workload(name=name).spec.uid)
    [admitted] = [entry for entry in history if entry.event == "ADMITTED"]
    return list(admitted.ranks[0].nodes)


def wait_of(client, name):
    return status_once(client, name, lambda status: status.wait).wait
