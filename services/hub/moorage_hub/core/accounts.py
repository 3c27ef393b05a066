"""Gathers the members' accounts: their history and GPU time, what budgets were charged, and their samples."""

from collections import defaultdict

import msgspec

from moorage.model.config import DEFAULT_WINDOW_MS
from moorage.model.federation import BY_HUB, RecountResponse, Tally
from moorage.model.ledger import HistoryEntry, Sample
from moorage.model.value import replace
from moorage.model.workload import Origin
from moorage_hub.core.members import Member
from moorage_hub.core.state import State, dispatch_of


def _cursor_note(member: Member) -> str:
    return f"recounted/{member.name}"


def disowned_note(origin: Origin) -> str:
    """Marks a stay that the hub ended itself, with its member lost."""
    return f"disowned/{origin.visit}/{origin.uid}"


def cursor(state: State, member: Member) -> int:
    return int(state.notes.get(_cursor_note(member), b"0"))


def _is_news(state: State, entry: HistoryEntry) -> bool:
    if not entry.origin:
        return bool(entry.uid)
    repeats = entry.event == "SUBMITTED" or (entry.event in ("HELD", "RELEASED") and BY_HUB in entry.message)
    return not repeats and disowned_note(entry.origin) not in state.notes


def take(state: State, member: Member, page: RecountResponse) -> None:
    """A member's own workloads get its name before their uids, as two members may use the same."""
    uids = {each.uid: each.origin.uid for each in page.entries if each.origin}
    if any(uid not in uids for each in page.entries for uid in each.related):
        uids |= {dispatch_of(state.workloads[uid]).uid: uid for uid in member.workloads}

    def at_hub(uid: str, origin: Origin | None = None) -> str:
        return origin.uid if origin else uids.get(uid) or f"{member.name}/{uid}"

    for entry in (each for each in page.entries if _is_news(state, each)):
        names = {"uid": at_hub(entry.uid, entry.origin), "related": tuple(map(at_hub, entry.related))}
        state.journal.history.append(replace(entry, sequence=0, cluster=member.name, origin=None, **names))
    for each in page.intervals:
        if not (each.origin and disowned_note(each.origin) in state.notes):
            state.journal.charge(replace(each, uid=at_hub(each.uid, each.origin), cluster=member.name, origin=None))
    state.set_note(_cursor_note(member), b"%d" % page.sequence)


def take_tally(state: State, member: Member, tally: Tally) -> None:
    if note := member.tally.take(tally, state.now_ms):
        state.set_note(member.tally.key, note)


def elsewhere(state: State, member: Member) -> Tally:
    gpu_ms, gpus = defaultdict[str, float](float), defaultdict[str, float](float)
    window_ms = state.catalog.settings.budget_window_ms or DEFAULT_WINDOW_MS
    for other in (each.tally for each in state.members.values() if each is not member):
        left = other.left(state.now_ms, window_ms)
        for totals, amounts in ((gpu_ms, other.tally.gpu_ms), (gpus, other.tally.gpus)):
            for name, amount in amounts.items():
                totals[name] += amount * left
    return Tally(dict(gpu_ms), dict(gpus))


def take_sample(state: State, period_ms: int) -> None:
    """The last sample of each member that can be reached, each stretched to this period."""
    samples = [each.sample for each in state.members.values() if each.listed and each.sample and each.sample.period_ms]
    if samples:
        figures = {
            field.name: sum(getattr(each, field.name) * period_ms / each.period_ms for each in samples)
            for field in msgspec.structs.fields(Sample)
            if field.name.endswith("_gpu_ms")
        }
        state.journal.samples.append(Sample(state.now_ms, float(period_ms), **figures))
