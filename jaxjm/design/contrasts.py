"""Decides which factors lose their reference level, so that the columns span each term once.

The choices and their order are formulaic's, whose own search takes minutes for a long product.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

from jaxjm.design.expressions import Expression
from jaxjm.design.factors import Factor
from jaxjm.design.limits import Allowance


class Coding(NamedTuple):
    """The factor at `place` in a list, with all its columns or without its reference level."""

    place: int
    is_reduced: bool

    def columns(self, factors: list[Factor]) -> dict[str, Expression]:
        factor = factors[self.place]
        return (factor.reduced or {}) if self.is_reduced else factor.columns


Product = tuple[Coding, ...]


def full_rank(
    terms: Iterable[list[int]], factors: list[Factor], allowance: Allowance, subject: str
) -> Iterator[Product]:
    """Each term lists places in `factors`. All columns are counted before any product comes."""
    spanned: set[frozenset[Coding]] = set()
    by_term = []
    for term in terms:
        own = [part for part in _span(term, factors) if frozenset(part) not in spanned]
        spanned.update(map(frozenset, own))
        sizes = (math.prod(len(coding.columns(factors)) for coding in part) for part in own)
        allowance.spend(sum(max(1, size) for size in sizes), subject)  # an empty one takes work too
        by_term.append(own)
    return (part for own in by_term for part in _merged(own).values())


def _span(term: list[int], factors: list[Factor]) -> Iterator[Product]:
    """Each way to reduce, or leave out, the factors whose columns sum to one."""
    choices = [
        [Coding(k, False)] if factors[k].reduced is None else [Coding(k, True), None] for k in term
    ]
    return (tuple(filter(None, chosen)) for chosen in product(*choices))


def _merged(parts: Iterable[Product]) -> dict[frozenset[Coding], Product]:
    """A product with a reduced factor, and the same without it, make one with the whole factor."""
    kept: dict[frozenset[Coding], Product] = {}
    for part in sorted(parts, key=len):
        key = frozenset(part)
        partners = {rest: x for x in part if x.is_reduced and (rest := key - {x}) in kept}
        if not partners:
            kept[key] = part
            continue
        first = next(other for other in kept if other in partners)
        del kept[first]
        whole = tuple(Coding(x.place, False) if x == partners[first] else x for x in part)
        kept = _merged([*kept.values(), whole])
    return kept
