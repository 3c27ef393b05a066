"""The bounds on how many workloads admission keeps, which bound its memory."""

from moorage.model.errors import MoorageError, Reason
from moorage_admission.core.state import State

DEFAULT_MAX_WAITING = 500_000
DEFAULT_MAX_FINISHED = 100_000
# Accepted and not yet in the ledger. This is a few seconds of work.
MAX_UNSTORED = 10_000
_BEHIND_RETRY_MS, _FULL_RETRY_MS = 500, 5_000


def check(state: State, more: int, arriving: int, unstored: int) -> None:
    """`arriving` workloads have yet to reach the state, and `unstored` ones the ledger."""
    most = state.catalog.settings.max_waiting or DEFAULT_MAX_WAITING
    if (waiting := state.waiting + arriving) + more > most:
        message = (
            f"{waiting:,} workloads are waiting, and {more:,} more would pass the limit of {most:,}. "
            "Try again later, or raise the setting maxWaiting."
        )
        raise MoorageError(Reason.OVERLOADED, message, retry_after_ms=_FULL_RETRY_MS)
    if arriving + unstored >= MAX_UNSTORED:
        message = "workloads arrive faster than they can be stored. Try again shortly."
        raise MoorageError(Reason.OVERLOADED, message, retry_after_ms=_BEHIND_RETRY_MS)


def forget_surplus(state: State) -> None:
    """Forgets the workloads that finished first, before their time."""
    most = state.catalog.settings.max_finished or DEFAULT_MAX_FINISHED
    while len(state.forgettable) > most:
        state.forget(state.workloads[next(iter(state.forgettable))])
