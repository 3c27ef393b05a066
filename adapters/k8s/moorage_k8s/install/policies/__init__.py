"""The admission policies that keep queued work from starting. The API server applies them, or else the webhook."""

from collections.abc import Sequence

from moorage.model.accelerators import DEFAULT_ACCELERATORS, Accelerators
from moorage_k8s.install.policies import guards, jobs, leader_worker_sets, pods, templates
from moorage_k8s.install.policies.policy import Policy


def policies(
    local_queue_version: str, accelerators: Accelerators = DEFAULT_ACCELERATORS, dra_resources: Sequence[str] = ()
) -> list[Policy]:
    """`dra_resources` are the extended resources that DeviceClasses serve."""
    # A dry run cannot show them all in force, so each sort ends with one that it can show.
    return [
        guards.held_label(),
        pods.REJECTED_PODS,
        *([pods.dra_pods(dra_resources)] if dra_resources else []),
        *pods.policies(local_queue_version, accelerators),
        *leader_worker_sets.policies(local_queue_version, accelerators),
        *jobs.policies(local_queue_version, accelerators),
        *(templates.replica_sets(), templates.cron_jobs(), templates.deployments(accelerators)),
        *(guards.other_kinds(), guards.NODE_UPDATES, guards.local_queue_terms(), guards.POD_UPDATES, guards.NODE_NAME),
        guards.unqueued(accelerators),
    ]
