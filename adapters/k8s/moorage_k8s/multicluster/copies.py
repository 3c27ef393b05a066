"""What the copy of a hub's Job is made of."""

from moorage.manifests import keys
from moorage.manifests.workloads import origin_from
from moorage.model.workload import Origin
from moorage_k8s.client.metadata import Json, annotations_of
from moorage_k8s.core import label_names
from moorage_k8s.kinds.job import JOB, LAST_APPLIED, own_labels

# The hub passes a hold on itself.
_NOT_COPIED = (LAST_APPLIED, keys.HOLD, keys.ORIGIN, keys.SUBMITTER, label_names.CLUSTER)
# A copy that deleted itself could take its last status with it.
_DROPPED = ("managedBy", "selector", "manualSelector", "ttlSecondsAfterFinished")
_EDITABLE = ("parallelism", "completions", "activeDeadlineSeconds", "backoffLimit")


def origin_of(copy: Json) -> Origin | None:
    return origin_from(annotations_of(copy).get(keys.ORIGIN, ""))


def editable(job: Json) -> Json:
    """The parts of a copy that follow later edits."""
    annotations = {key: value for key, value in annotations_of(job).items() if key not in _NOT_COPIED}
    spec = {key: job["spec"][key] for key in _EDITABLE if key in job["spec"]}
    return {"metadata": {"labels": own_labels(job), "annotations": annotations}, "spec": spec}


def copy_of(job: Json, visit: int) -> Json:
    meta, template, kept = job["metadata"], job["spec"]["template"], editable(job)["metadata"]
    ours = {
        keys.ORIGIN: f"{meta['uid']}/{visit}",
        label_names.FAILED_BEFORE: str(job.get("status", {}).get("failed", 0)),
    }
    spec = {key: value for key, value in job["spec"].items() if key not in _DROPPED}
    template = template | {"metadata": template.get("metadata", {}) | {"labels": own_labels(template)}}
    copy = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": meta["name"], "labels": kept["labels"], "annotations": kept["annotations"] | ours},
        "spec": spec | {"template": template},
    }
    return JOB.with_suspend(copy, True)


def patch_between(old: Json, new: Json) -> Json:
    """As a JSON merge patch."""
    patch: Json = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        if value != old.get(key):
            both = isinstance(value, dict) and isinstance(old.get(key), dict)
            patch[key] = patch_between(old[key], value) if both else value
    return patch
