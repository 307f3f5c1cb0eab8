"""Expands a formula into named columns.

formulaic only parses the text. It is never asked for columns, because it would evaluate any Python
that a formula held.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from jaxjm.design.contrasts import full_rank
from jaxjm.design.expressions import Expression, Source, features
from jaxjm.design.factors import factor_sources, read_factor
from jaxjm.design.limits import Allowance, describe_formula
from jaxjm.design.memory import Learnt, Memory, NeedsDataError
from jaxjm.design.parsing import Term, parse_terms
from jaxjm.design.syntax import quote_name
from jaxjm.errors import ModelError
from jaxjm.execution.cache import kept

INTERCEPT = "Intercept"

Columns = dict[str, list[Expression]]
"""The factors that multiply to each column."""


@dataclass(frozen=True)
class Formula:
    text: str
    response_terms: tuple[Term, ...] | None
    terms: tuple[Term, ...]

    def check(self) -> list[Expression]:
        """Raises any error that needs no data, and returns the factors with an association term."""
        found, associated = [], {}
        for text, is_name in self.factors:
            with suppress(NeedsDataError):
                columns = read_factor(text, Memory(Learnt()), is_name=is_name).columns
                associated[text, is_name] = [x for x in columns.values() if features(x)]
        for term in self.terms:
            own = [x for factor in term for x in associated.get(factor, ())]
            if len(own) > 1:
                raise ModelError(
                    f"In {self.text!r}, {' and '.join(map(str, features(*own)))} are multiplied, "
                    "but a term can have only one association. Make each a term of its own."
                )
            found += own
        return found

    def sources(self) -> list[Source]:
        """The columns that the right side reads, before anything is learnt."""
        return [s for text, is_name in self.factors for s in factor_sources(text, is_name=is_name)]

    def response(self) -> Expression:
        """The one expression on the left of the `~`."""
        match self.response_terms:
            case [[(text, is_name)]]:
                with suppress(NeedsDataError):
                    factor = read_factor(text, Memory(Learnt()), is_name=is_name)
                    if list(factor.columns) == [text] and not features(factor.columns[text]):
                        return factor.columns[text]
        raise ModelError(
            f"The marker formula {self.text!r} needs one response on the left of a '~', such as "
            "log(y) or I(y / 1000), which learns nothing from data. For a standardised response, "
            "write the numbers, as in I((y - 50) / 10)."
        )

    def expand(self, memory: Memory, allowance: Allowance) -> Columns:
        factor_keys = self.factors
        indices = {key: index for index, key in enumerate(factor_keys)}
        factors = [read_factor(text, memory, is_name=is_name) for text, is_name in indices]
        terms = ([indices[key] for key in term] for term in self.terms)
        names, quoted_names, columns = [], [], []
        for codings in full_rank(terms, factors, allowance, describe_formula(self.text)):
            keys = [factor_keys[coding.place] for coding in codings]
            coded_factors = [coding.columns(factors) for coding in codings]
            if memory.sample is not None and {} in coded_factors:
                raise ModelError(
                    f"In {self.text!r}, {keys[coded_factors.index({})][0]!r} has one level or is "
                    "constant, so it would get no coefficient. Leave it out or, for published "
                    "parameters, list the levels in C(column, levels=[...])."
                )
            for items in product(*(x.items() for x in reversed(coded_factors))):
                labels = [label for label, _ in reversed(items)]
                names.append(":".join(labels) or INTERCEPT)
                quoted_names.append(":".join(map(_quote_label, labels, keys)) or INTERCEPT)
                columns.append([expression for _, expression in reversed(items)])
        return dict(zip(self._resolve_names(names, quoted_names), columns, strict=True))

    def _resolve_names(self, names: list[str], quoted_names: list[str]) -> list[str]:
        """Use backticks where a column, such as `a:b`, has the name of another term."""
        counts = Counter(names)
        names = [x if counts[x] == 1 else y for x, y in zip(names, quoted_names, strict=True)]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ModelError(
                f"In {self.text!r}, two coefficients have the name {repeated[0]!r}. Leave out "
                "one of the terms, or rename its column or level."
            )
        return names

    @property
    def response_text(self) -> str:
        """The response as a label, or "" without one."""
        return self.response_terms[0][0][0] if self.response_terms else ""

    @property
    def factors(self) -> Term:
        """Each one once."""
        return tuple(dict.fromkeys(factor for term in self.terms for factor in term))


def _quote_label(label: str, factor_key: tuple[str, bool]) -> str:
    text, is_name = factor_key
    if not is_name:
        return label
    return (f"`{text}`" if text == INTERCEPT else quote_name(text)) + label.removeprefix(text)


@lru_cache(maxsize=1024)
def parse(text: str, *, force_intercept: bool = False) -> Formula:
    """Parses without evaluating anything."""
    return kept(_parse, text, force_intercept)  # formulaic is slow to import


def _parse(text: str, force_intercept: bool) -> Formula:
    response, terms = parse_terms(text)
    return Formula(text, response, tuple(dict.fromkeys([(), *terms])) if force_intercept else terms)
