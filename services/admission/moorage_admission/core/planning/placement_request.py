"""A question to placement, with what to do about its answer."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, TypeVar

from moorage.model.placement import Answer, GangRequest
from moorage_admission.core.state.state import State


class PlacementRequest(NamedTuple):
    # Each is planned on top of the plans before it. The answers end at the first refusal.
    gangs: tuple[GangRequest, ...]
    # Takes the answers, and whether the state has changed since the question.
    on_answers: Callable[[Sequence[Answer], bool], object]
    # False if the answer takes no nodes that a lost rank could need, so that it still counts once one is lost.
    takes_nodes: bool = True


def single(gang: GangRequest, on_answer: Callable[[Answer, bool], None], takes_nodes: bool = True) -> PlacementRequest:
    def on_answers(answers: Sequence[Answer], state_moved: bool) -> None:
        for answer in answers:
            on_answer(answer, state_moved)

    return PlacementRequest((gang,), on_answers, takes_nodes)


T = TypeVar("T")
# Work that needs several answers. The cycle sends each request that it yields, and resumes it after the answer.
WhatIf = Generator[PlacementRequest, None, T]


class Interrupted(Exception):
    """Placement gave no answer that could be used, or the configuration has changed."""


def ask(state: State, *gangs: GangRequest) -> WhatIf[tuple[Sequence[Answer], bool]]:
    """The answers, and whether the state has changed meanwhile."""
    heard: list[tuple[Sequence[Answer], bool]] = []
    tree = state.tree
    yield PlacementRequest(gangs, lambda answers, state_moved: heard.append((answers, state_moved)), takes_nodes=False)
    if not (heard and heard[0][0]) or state.tree is not tree:
        raise Interrupted
    return heard[0]
