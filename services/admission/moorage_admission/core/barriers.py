"""What reservations and drains keep from a start: some nodes, and some quota."""

from collections.abc import Iterator

from moorage.deciding.tree import Branch, Demand, Grip
from moorage.model.value import replace
from moorage.model.workload import Funding
from moorage_admission.core import quota
from moorage_admission.core.backlog import Lane
from moorage_admission.core.flavors import Option
from moorage_admission.core.quota import Shortage
from moorage_admission.core.reservations import Reserved, borrows
from moorage_admission.core.state import State


def funding_in_line(lane: Lane) -> Funding:
    """How a workload starts when it simply fits."""
    return Funding.UNFUNDED if lane.holder.sliced else Funding.UNSPECIFIED


def _protection_ms(lane: Lane) -> int:
    return 0 if lane.holder.sliced else lane.protection_ms


def _closed_or_closing(state: State, line: Branch, protection_ms: int, lane: Lane | None) -> tuple[str, ...]:
    """Protection starts only once the run's own victims have left."""
    claim_ms = lane.leaving_ms if lane and protection_ms else 0
    closing = state.drains.due_by(state.now_ms + max(claim_ms + protection_ms, line.contract.notice_ms))
    return (*closing, *state.health.awaited) if lane else closing


def barred_nodes(
    state: State,
    line: Branch,
    protection_ms: int,
    funding: Funding,
    lane: Lane | None = None,
    demand: Demand | None = None,
) -> tuple[str, ...]:
    nodes = _closed_or_closing(state, line, protection_ms, lane)
    for reserved in state.reservations.holding_nodes.values():
        if reserved.binds(line, protection_ms, funding, lane, state.now_ms, demand):
            nodes += reserved.terms.nodes
    return nodes


def _takes_back_its_own(state: State, lane: Lane, option: Option) -> bool:
    """A queue within its quota goes before a reservation for borrowed quota, if it cannot go elsewhere."""
    holder = lane.holder
    return (
        bool(option.demand)
        and not borrows(holder, option.demand)
        and any(
            each.lane.holder is not holder
            and each.lane.holder.path[-1] is holder.path[-1]
            and borrows(each.lane.holder, each.option.demand)
            for each in state.reservations.holding_nodes.values()
        )
    )


def fenced(state: State, lane: Lane, option: Option) -> Iterator[Option]:
    """The option with the nodes that it may not use, and then with fewer of them if it has a right to that."""
    if option.order or not (state.reservations.holding_nodes or state.drains.timed or state.health.awaited):
        yield option
        return
    protection_ms = _protection_ms(lane)
    nodes = barred_nodes(state, lane.branch, protection_ms, funding_in_line(lane), lane, option.demand)
    draining = _closed_or_closing(state, lane.branch, protection_ms, lane)
    for barred in (nodes, draining) if nodes != draining and _takes_back_its_own(state, lane, option) else (nodes,):
        tag = b"%d %d" % (len(barred), hash(barred))
        yield replace(option, gang=replace(option.gang, held_nodes=barred), fence=tag) if barred else option


def _binds(state: State, reserved: Reserved, lane: Lane, option: Option) -> bool:
    return reserved.binds(lane.branch, _protection_ms(lane), funding_in_line(lane), lane, state.now_ms, option.demand)


def defers(state: State, lane: Lane, option: Option) -> bool:
    """Whether it leaves alone what the queues above keep for a reservation."""
    holder = lane.holder
    if (
        not holder.parent
        or not borrows(holder, option.demand)
        or lane.bucket.tickets[0].uid in state.reservations.by_uid
    ):
        return False
    rivals = (
        each for each in state.reservations.keeping_quota.values() if each.lane.holder.path[-1] is holder.path[-1]
    )
    return all(each.lane.holder is not holder and _binds(state, each, lane, option) for each in rivals)


def shortages_for(state: State, lane: Lane, option: Option) -> tuple[list[Shortage], Reserved | None]:
    """What it is short of, and the reservation to blame if it would otherwise fit."""
    holder, demand = lane.holder, option.demand
    plain = list(quota.shortages(holder, demand))
    own = state.reservations.by_holder.get(holder)
    if own and not holder.sliced and _binds(state, own, lane, option):
        both = {slot: amount + own.option.demand.get(slot, 0) for slot, amount in demand.items()}
        short, reserved = list(quota.shortages(holder, both)), own
    elif state.reservations.keeping_quota and defers(state, lane, option):
        short = list(quota.shortages(holder, demand, deferring=True))
        reserved = next(iter(state.reservations.keeping_quota.values()))
    else:
        return plain, None
    # By evicting, it need free only what it takes itself, and not what the reservation still lacks.
    least = {each[:2]: each.excess for each in plain}
    short = [each._replace(excess=max(least.get(each[:2], 0), min(each.excess, demand[each.slot]))) for each in short]
    return short, reserved if short and not plain else None


def spares_promised_quota(
    state: State, line: Branch, demand: Demand, protection_ms: int, lane: Lane | None = None
) -> bool:
    """Whether a promise could still be kept if this much more quota were protected."""
    holder = line.holder
    for reserved in state.reservations.holding_nodes.values() if holder and holder.nominal else ():
        if (
            reserved.promised
            and reserved.lane.holder is holder
            and reserved.binds(line, protection_ms, Funding.FUNDED, lane, state.now_ms)
        ):
            going = reserved.in_the_way(state.fleet)
            firm = [
                a
                for uid, a in state.accounts.items()
                if a.holder is holder and uid not in going and a.grip in (Grip.PROTECTED, Grip.UNPROTECTED)
            ]
            for slot, promised in reserved.option.demand.items():
                if (
                    slot in demand
                    and promised + demand[slot] + sum(each.held.get(slot, 0) for each in firm) > holder.potential[slot]
                ):
                    return False
    return True
