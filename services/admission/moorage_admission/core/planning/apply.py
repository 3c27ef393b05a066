"""Carries out the planner's decision to start a workload. Every start from the backlog passes through here."""

from typing import NamedTuple

from moorage.model.workload import Wait
from moorage_admission.core.planning import slow_victims
from moorage_admission.core.planning.planner import Start
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import evictions, migration, pod_failures, starting


class Applied(NamedTuple):
    started: bool
    # Set if a brake holds its evictions back.
    deferred: Wait | None = None


def apply_start(state: State, start: Start) -> Applied:
    nomination, plan = start
    workload, option = state.workloads[nomination.order_key.uid], nomination.option
    # These two depend on the one workload and not on its class. Each takes it out of that class if it fails.
    if state.park_if_over_namespace_quota(workload, [each.id for each in plan.victims]):
        return Applied(False)
    is_promised = workload.status.reservation and workload.status.reservation.promised_at_ms
    if not (option.order or is_promised) and pod_failures.requeue_if_on_closed_nodes(
        state, workload, option.gang, plan
    ):
        return Applied(False)
    plan = slow_victims.without_victims_of_other_claims(state, workload.spec.uid, plan)
    plan = slow_victims.with_offset_victims(state, plan, nomination.entry.quota_queue, option.demand)
    if slow_victims.would_start_late(state, workload.spec.uid, plan):
        return Applied(False)
    if deferred := evictions.defer_plan(state, workload.spec.uid, plan):
        return Applied(False, deferred)
    migration.announce(state, plan)
    starting.take(state, workload, nomination.entry, option, plan, nomination.why, nomination.funding)
    return Applied(True)
