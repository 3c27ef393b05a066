"""The configuration that a replay runs under: the files' or a plain one, as the policy changes it."""

from collections.abc import Iterable
from enum import StrEnum
from hashlib import blake2b
from urllib.parse import quote

from moorage.model.config import (
    NEVER,
    SETTINGS_NAME,
    Budget,
    Config,
    Flavor,
    FlavorQuota,
    Queue,
    Quota,
    ResourceGroup,
    Settings,
    Sharing,
    Terms,
)
from moorage.model.fleet import GPU
from moorage.model.value import replace

ROOT = "Queue/fleet"
_ANY_NODE = "any node"
_MORE_THAN_ANY_FLEET = 2**50
_LONGEST_NAME = 200


class Policy(StrEnum):
    BUDGETS = "budgets"
    FIFO = "fifo"
    STRICT = "strict"


def plain_queue_name(text: str) -> str:
    """A legal name of its own for any text."""
    name = quote(text, safe="")
    if len(name) > _LONGEST_NAME or f"Queue/{name}" == ROOT:
        name = f"{name[:_LONGEST_NAME]}#{blake2b(text.encode(), digest_size=8).hexdigest()}"
    return f"Queue/{name}"


def with_equal_budgets(config: Config, queues: Iterable[str]) -> Config:
    children = (Queue(plain_queue_name(text), ROOT, budget=Budget(weight=1)) for text in sorted(queues))
    return replace(config, queues=(Queue(ROOT), *children))


def _in_arrival_order(queue: Queue, strict: bool) -> Queue:
    queue = replace(queue, budget=None, terms=Terms(), reserve_gpus=0, sharing=Sharing.UNSPECIFIED)
    if strict and queue.kind == "Queue" and not (queue.parent or queue.resource_groups):
        # Only a queue with quota can keep strict order.
        ample = FlavorQuota(_ANY_NODE, (Quota(GPU, _MORE_THAN_ANY_FLEET),))
        queue = replace(queue, resource_groups=(ResourceGroup((ample,)),))
    return replace(queue, strict_fifo=strict and bool(queue.resource_groups))


def under(policy: Policy, config: Config) -> Config:
    """A replay has no notice period, and keeps no finished workload."""
    settings = replace(next(iter(config.settings), Settings(SETTINGS_NAME)), keep_finished_ms=0)
    if policy is not Policy.BUDGETS:
        strict = policy is Policy.STRICT
        settings = replace(settings, reserve_after_ms=NEVER, fair_sharing=False, usage=None)
        config = replace(
            config,
            queues=tuple(_in_arrival_order(queue, strict) for queue in config.queues),
            flavors=config.flavors + (Flavor(_ANY_NODE),) * strict,
            budget_changes=(),
        )
    queues = tuple(replace(queue, terms=replace(queue.terms, notice_ms=0)) for queue in config.queues)
    return replace(config, queues=queues, settings=(settings,))
