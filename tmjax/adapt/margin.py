"""The terms that a downward-closed set of multi-indices may take next."""

from collections.abc import Collection, Iterable

Index = tuple[int, ...]
"""A multi-index as its ascending variables, each repeated as often as its degree: x0 x2^2 is ``(0, 2, 2)``."""


def margin(terms: Collection[Index], variables: Iterable[int], max_degree: int) -> list[Index]:
    """The terms in `variables`, of at most `max_degree` in each, that are not in `terms` but whose divisors all are."""
    known = set(terms)
    grown = {tuple(sorted((*term, v))) for v in variables for term in known if term.count(v) < max_degree}
    return sorted(term for term in grown - known if all(term[:i] + term[i + 1 :] in known for i in range(len(term))))
