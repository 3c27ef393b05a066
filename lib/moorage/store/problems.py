"""Reports what is wrong with parts of a request or a step, while the other parts take effect."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from moorage.model.admission import Problem
from moorage.model.errors import MoorageError
from moorage.model.value import Value

T = TypeVar("T")
Reply = Value | MoorageError | None


def reply_to(event: T, handle: Callable[[T], Value | None]) -> Reply:
    """One event's error is its reply, and the step goes on."""
    try:
        return handle(event)
    except MoorageError as error:
        return error


def problem_of(error: MoorageError) -> Problem:
    return Problem(str(error.reason), error.subject, error.field, error.message)


def problems_in(items: Iterable[T], take: Callable[[T], object]) -> list[Problem]:
    """Takes each item on its own, so that a bad one never stalls the others."""
    problems = []
    for item in items:
        try:
            take(item)
        except MoorageError as error:
            problems.append(problem_of(error))
    return problems
