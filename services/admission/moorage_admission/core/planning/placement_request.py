"""A question to placement that is asked by itself, with what to do about its answer."""

from collections.abc import Callable
from typing import NamedTuple

from moorage.model.placement import Answer, GangRequest


class PlacementRequest(NamedTuple):
    request: GangRequest
    # Takes the answer, and whether the state has changed since the question.
    settle: Callable[[Answer, bool], None]
    # False if its answer evicts nobody, whatever victims it names.
    may_evict: bool = True
    # Asked after it, each on top of the plans before. Their answers follow its own.
    others: tuple[GangRequest, ...] = ()
