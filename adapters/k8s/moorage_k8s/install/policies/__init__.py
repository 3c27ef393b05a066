"""The admission policies that keep queued work from starting, so that no webhook has to stay alive."""

from moorage.model.accelerators import DEFAULT_ACCELERATORS, Accelerators
from moorage_k8s.client.metadata import Json
from moorage_k8s.install.policies import guards, jobs, pods, templates


def policies(version: str, local_queue_version: str, accelerators: Accelerators = DEFAULT_ACCELERATORS) -> list[Json]:
    """Each policy, followed by the bindings that put it in force."""
    # A dry run cannot show them all in force, so each sort ends with one that it can show.
    chosen = [
        guards.held_label(),
        pods.REJECTED_PODS,
        *pods.policies(local_queue_version, accelerators),
        *jobs.policies(local_queue_version),
        *(templates.replica_sets(), templates.cron_jobs(), templates.deployments(accelerators)),
        *(guards.other_kinds(), guards.local_queue_terms(), guards.POD_UPDATES, guards.NODE_NAME),
        guards.unqueued(accelerators),
    ]
    return [item for policy in chosen for item in policy.manifests(version)]
