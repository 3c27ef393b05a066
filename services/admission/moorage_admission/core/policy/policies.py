"""Chooses the policy of a quota queue."""

from moorage.store.queue_tree import QueueNode
from moorage_admission.core.planning.policy import Policy
from moorage_admission.core.planning.refusal_cache import RefusalCache
from moorage_admission.core.policy.budget.budget_policy import BudgetPolicy
from moorage_admission.core.policy.quota.quota_policy import QuotaPolicy
from moorage_admission.core.state.state import State


def policy_of(state: State, quota_queue: QueueNode, refusals: RefusalCache) -> Policy:
    return BudgetPolicy(state, refusals, quota_queue) if quota_queue.has_budgets else QuotaPolicy(state, refusals)
