"""The advice that follows from a workload's reason for waiting alone. `Explain` adds what needs the live state."""

from moorage.model.config import KINDS, Booking
from moorage.model.placement import ExclusionRule, Refusal
from moorage.model.quantities import counted
from moorage.model.workload import Wait, WaitCause, Workload

_REMEDIES = {
    WaitCause.SOLVER_OUT_OF_TIME: "It is tried again by itself. Fewer pod sets or constraints make it easier to place.",
    WaitCause.VICTIMS_LEAVING: "Nothing is needed: it starts when the evicted pods are gone.",
    WaitCause.WOULD_START: "Ask Kueue why it waits: `kubectl describe` its Workload.",
    WaitCause.UNSUPPORTED: "Remove that from its manifest, and submit it again.",
    WaitCause.NOT_ALLOWED: "Use a queue that allows it, or have this queue's selector or terms changed.",
    WaitCause.BACKING_OFF: "It goes back in line by itself. `moorage release` puts it back at once.",
    WaitCause.INCOMPLETE: "It gets in line by itself once that is resolved, and need not be submitted again.",
    WaitCause.PROVISIONING: "Nothing is needed: it starts when its nodes are there, unless the order fails.",
}
_BOOKING_REMEDIES = {
    WaitCause.HELD: "It gets in line for the booking's nodes by itself when the booking starts.",
    WaitCause.FULL_NOW: "It starts as soon as the booking's nodes have room. Without the label it could use others.",
    WaitCause.MISCONFIGURED: "Correct or remove the label, or make the booking. `moorage get bookings` lists them.",
    WaitCause.NOT_ALLOWED: "Submit it to the booking's queue, or remove the label.",
    WaitCause.NEVER_FITS: "Ask for what the booking's nodes have, or remove the label to ask for other nodes.",
}


def _to_fit(refusal: Refusal | None) -> str:
    if refusal and 0 < refusal.largest_gang < refusal.asked:
        return f"Ask for no more than {counted(refusal.largest_gang, 'pod')}, or add nodes."
    if not refusal or refusal.largest_gang:
        return "Ask for less, or add nodes that suit it."
    if any(each.rule is ExclusionRule.TOO_SMALL for each in refusal.excluded):
        return "Ask for smaller pods, or add larger nodes."
    if refusal.excluded:
        return "Add nodes that suit it, or change the selectors, tolerations or topology that exclude these."
    return "Add nodes that suit it."


def _to_release(workload: Workload) -> list[str]:
    """A release is refused while the workload's source holds it."""
    if not (workload.spec.held and workload.spec.source):
        return ["Release it with `moorage release`."]
    at_source = "Lift the hold where it was submitted."
    return [at_source, "Then release it with `moorage release`."] if workload.status.held else [at_source]


def for_wait(workload: Workload, wait: Wait) -> list[str]:
    """Empty if what would help depends on other work."""
    if wait.object and wait.object.kind == KINDS[Booking] and wait.cause in _BOOKING_REMEDIES:
        return [_BOOKING_REMEDIES[wait.cause]]
    if wait.cause is WaitCause.NEVER_FITS:
        return [_to_fit(wait.refusal)]
    if wait.cause is WaitCause.HELD:
        return [f"Remove the stop policy of {wait.object.name}."] if wait.object else _to_release(workload)
    if wait.cause is WaitCause.MISCONFIGURED and wait.object:
        return [f"Create or correct {wait.object.name}."]
    return [_REMEDIES[wait.cause]] if wait.cause in _REMEDIES else []
