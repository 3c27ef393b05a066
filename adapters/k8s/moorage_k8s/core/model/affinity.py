"""Combines node affinities. Each is a list of terms, one of which must hold, and the empty list allows every node."""

from collections.abc import Iterable
from itertools import product

from moorage.model.fleet import Requirement, Selector
from moorage.model.value import fingerprint

Affinity = tuple[Selector, ...]


def both(one: Affinity, other: Affinity) -> Affinity:
    """Applying the same affinity again changes nothing."""
    if not one or not other or one == other:
        return one or other
    terms = {frozenset(a.requirements + b.requirements) for a, b in product(one, other)}
    loosest = (term for term in terms if not any(looser < term for looser in terms))
    return tuple(sorted((Selector(tuple(sorted(term, key=fingerprint))) for term in loosest), key=fingerprint))


def either(affinities: Iterable[Affinity]) -> Affinity:
    """Terms that only list values of one label are merged, as local volumes come by the thousand."""
    values: dict[str, set[str]] = {}
    others: set[Selector] = set()
    for affinity in affinities:
        if not affinity:
            return ()
        for term in affinity:
            match term.requirements:
                case (Requirement(operator="In") as only,):
                    values.setdefault(only.key, set()).update(only.values)
                case _:
                    others.add(term)
    merged = (Selector((Requirement(key, "In", tuple(sorted(some))),)) for key, some in values.items())
    return tuple(sorted((*merged, *others), key=fingerprint))
