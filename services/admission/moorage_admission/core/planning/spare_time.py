"""Runs callers' what-ifs, one question at a time, when the cycle has nothing to ask placement."""

from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from moorage_admission.core.planning.placement_request import PlacementRequest, T, WhatIf


class SpareTime:
    def __init__(self) -> None:
        self._waiting: deque[tuple[WhatIf[Any], Future[Any]]] = deque()

    def add(self, what_if: WhatIf[T]) -> Future[T]:
        """It begins at the next step. Cancel the result to give it up."""
        result = Future[T]()
        self._waiting = deque(each for each in self._waiting if not each[1].cancelled())
        self._waiting.append((what_if, result))
        return result

    def next_request(self) -> PlacementRequest | None:
        while self._waiting:
            if request := _resume(*self._waiting[0]):
                return request
            self._waiting.popleft()
        return None


def _resume(what_if: WhatIf[T], result: Future[T]) -> PlacementRequest | None:
    """A what-if changes nothing, so its failure goes to its caller, who may give up at any moment."""
    with suppress(InvalidStateError):
        try:
            return None if result.cancelled() else next(what_if)
        except StopIteration as end:
            result.set_result(end.value)
        except Exception as error:
            result.set_exception(error)
    return None
