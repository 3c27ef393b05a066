"""Manifests with defaults filled in, and ways to read them from files."""

from pathlib import Path

import pytest
import yaml

from moorage.manifests.files import read_files
from moorage.model.errors import MoorageError
from moorage.model.fleet import GPU

GKE = Path(__file__).parents[2] / "examples" / "gke"
K = "kueue.x-k8s.io/"


def container(requests=None, **fields):
    return {"name": "main", "image": "trainer", "resources": {"requests": requests or {}}} | fields


def template(gpus=8, annotations=None, labels=None, **spec):
    main = container(resources={"limits": {GPU: gpus}})
    return {
        "metadata": {"annotations": annotations or {}, "labels": labels or {}},
        "spec": {"containers": [main]} | spec,
    }


def job(pods=4, pod=None, meta=None, **spec):
    spec = {"parallelism": pods, "completions": pods, "template": pod or template()} | spec
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"} | (meta or {}), "spec": spec}


def jobset(**jobs):
    """Each value is (replicas, parallelism, template)."""
    listed = [
        {"name": name, "replicas": replicas, "template": {"spec": job(pods, pod)["spec"]}}
        for name, (replicas, pods, pod) in jobs.items()
    ]
    head = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": {"name": "set"}}
    return head | {"spec": {"replicatedJobs": listed}}


def pod(name, *args, meta=None, status=None, **fields):
    body = template(*args, **fields)
    body["metadata"] |= {"name": name} | (meta or {})
    return {"apiVersion": "v1", "kind": "Pod", "status": status or {}} | body


def kueue(kind, spec, version="v1beta2", name="team"):
    return {"apiVersion": K + version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def native(kind, name="team", **spec):
    return {"apiVersion": "moorage.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def cluster_queue(quota=None, version="v1beta2", **spec):
    flavors = [{"name": "gpu", "resources": [{"name": GPU, "nominalQuota": 64} | (quota or {})]}]
    return kueue("ClusterQueue", {"resourceGroups": [{"coveredResources": [GPU], "flavors": flavors}]} | spec, version)


def read_text(content, name="in.yaml"):
    """Writes into the working directory, which conftest.py makes a temporary one."""
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_files([Path(name)])


def read(*manifests):
    return read_text(yaml.safe_dump_all(manifests))


def workload(*manifests):
    [spec] = read(*manifests).workloads
    return spec


def pod_set(*args, **fields):
    return workload(job(pod=template(*args, **fields))).pod_sets[0]


def refusal(reader, *args, **fields):
    with pytest.raises(MoorageError) as caught:
        reader(*args, **fields)
    return caught.value


def line_at(error):
    """The text of the line that an error points to."""
    file, line = error.subject.split(":")[:2]
    return Path(file).read_text().splitlines()[int(line) - 1].strip()
