"""Pods that do the same on a real kubelet, by their command, and on a pretend one, by their annotations."""

import json

from tests.support.waiting import eventually

GPU = "nvidia.com/gpu"
PODS = "/api/v1/namespaces/default/pods"


def container(name="main", *, run_s=3600, exit_code=0, stop_s=0, gpus=0, **fields):
    script = f"trap 'sleep {stop_s}; exit 143' TERM; sleep {run_s} & wait; exit {exit_code}"
    resources = {"limits": {GPU: gpus}} if gpus else {}
    return {"name": name, "image": "busybox:1.37", "command": ["sh", "-c", script], "resources": resources} | fields


def template(*, run_s=3600, exit_code=0, stop_s=0, gpus=0, main=None, pretend=None, **spec):
    script = {"run-seconds": run_s, "exit-code": exit_code, "stop-seconds": stop_s, **(pretend or {})}
    containers = [container(run_s=run_s, exit_code=exit_code, stop_s=stop_s, gpus=gpus, **(main or {}))]
    return {
        "metadata": {"annotations": {f"sandbox.moorage.dev/{key}": str(value) for key, value in script.items()}},
        "spec": {"restartPolicy": "Never", "containers": containers} | spec,
    }


def create_pod(cluster, name, node, finalizers=(), **options):
    pod = {"apiVersion": "v1", "kind": "Pod", **template(nodeName=node, **options)}
    pod["metadata"] |= {"name": name, "finalizers": finalizers}
    cluster.kubectl("create", "--validate=false", "-f-", stdin=json.dumps(pod))


def status_once(cluster, name, condition):
    def check():
        status = json.loads(cluster.read(f"{PODS}/{name}"))["status"]
        return condition(status) and status

    return eventually(check)


def status_in(cluster, name, phase):
    return status_once(cluster, name, lambda status: status["phase"] == phase)
