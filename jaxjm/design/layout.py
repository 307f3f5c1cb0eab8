"""A model's design: its formulas as kernel columns, and the covariates that those multiply."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxjm.design.expressions import (
    Category,
    Expression,
    Source,
    Variable,
    features,
    product,
    sources,
)
from jaxjm.design.factors import grouping_factor, read_factor
from jaxjm.design.formulas import INTERCEPT, Columns, parse
from jaxjm.design.limits import (
    Allowance,
    columns_allowance,
    effects_allowance,
    parameters_allowance,
)
from jaxjm.design.links import check_form, links_for
from jaxjm.design.markers import MarkerDesign, coded_response
from jaxjm.design.memory import Learnt, Memory, Sample
from jaxjm.design.time_functions import time_function
from jaxjm.errors import ModelError
from jaxjm.kernels import CONSTANT, Column, Link
from jaxjm.specification.effects import Continuous, Discrete
from jaxjm.specification.events import Event, Recurrent
from jaxjm.specification.joint import Specification
from jaxjm.specification.markers import Marker, Ordinal


class Groups(NamedTuple):
    """The levels of a column as text, and the covariate that holds each patient's position."""

    labels: tuple[str, ...]
    covariate: int

    def but_reference(self) -> "Groups":
        return self._replace(labels=self.labels[1:])


@dataclass(frozen=True)
class EventDesign:
    """`section` is where its parameters stand: "events" or "recurrent"."""

    event: Event | Recurrent
    section: str
    columns: dict[str, Column]
    links: dict[str, Link]
    strata: Groups | None
    frailty: int | None


@dataclass
class Design:
    """`covariates` and `of_time` hold each distinct expression, and a column that uses it.

    `hazards` has the events, and then the recurrent ones.
    """

    specification: Specification
    learnt: Learnt
    markers: dict[str, MarkerDesign] = field(default_factory=dict)
    hazards: dict[str, EventDesign] = field(default_factory=dict)
    covariates: dict[Expression, str] = field(default_factory=dict)
    of_time: dict[Expression, str] = field(default_factory=dict)
    covariance_groups: Groups | None = None
    mean_groups: Groups | None = None
    covariate_places: dict[Expression, int] = field(default_factory=dict)

    @cached_property
    def covariate_sources(self) -> tuple[Source, ...]:
        return sources(*self.covariates)

    @cached_property
    def marker_sources(self) -> tuple[Source, ...]:
        return sources(*(marker.response for marker in self.markers.values()))

    @property
    def varying(self) -> tuple[int, ...]:
        """The covariates that change with time."""
        if not (names := self.specification.time_varying):
            return ()
        read = map(sources, self.covariates)
        return tuple(k for k, own in enumerate(read) if any(s.name in names for s in own))

    def names_in(self, column: Column) -> list[str]:
        """What a design column depends on: time or not, and the tables' covariates."""
        covariate = [] if column.covariate is None else [list(self.covariates)[column.covariate]]
        time = "a term without time" if column.time == CONSTANT else self.specification.time
        return [time, *(source.name for source in sources(*covariate))]

    @property
    def effect_names(self) -> list[str]:
        own = (f"{name}: {term}" for name, marker in self.markers.items() for term in marker.random)
        return [*own, *(f"frailty({name})" for name in self.specification.frailties)]

    def marker_effects(self, name: str) -> dict[str, int]:
        """Where each of a marker's random terms lies in `b`."""
        names = self.effect_names
        return {term: names.index(f"{name}: {term}") for term in self.markers[name].random}

    def frailty_effect(self, name: str) -> int:
        return self.effect_names.index(f"frailty({name})")

    @property
    def correlated(self) -> Bool[np.ndarray, "effects effects"]:
        """Where the covariance may differ from 0."""
        found = np.eye(len(self.effect_names), dtype=bool)
        for block in self.specification.marker_blocks:
            own = [j for name in block for j in self.marker_effects(name).values()]
            found[np.ix_(own, own)] = True
        return found


def make_design(
    specification: Specification,
    learnt: Learnt,
    sample_for: Callable[[Expression | None], Sample | None] = lambda response: None,
) -> Design:
    """`sample_for` gives the training data behind a marker's response, or with None an event's."""
    design = Design(specification, learnt)
    n_columns, n_effects = columns_allowance(), effects_allowance()
    n_effects.spend(len(specification.frailties))
    for name, marker in specification.markers.items():
        memory = Memory(learnt, f"markers.{name}", sample_for(parse(marker.formula).response()))
        design.markers[name] = _marker(design, marker, memory, n_columns, n_effects)
    if not design.effect_names:
        raise ModelError(
            "The model has 0 random effects, and needs 1 or more. Change Marker(random=...)."
        )
    for name in specification.processes:
        memory = Memory(learnt, f"events.{name}", sample_for(None))
        design.hazards[name] = _event(design, name, memory, n_columns)
    if isinstance(effects := specification.random_effects, Continuous):
        memory = Memory(learnt, sample=sample_for(None))
        design.covariance_groups = _groups(design, effects.covariance_by, memory)
        design.mean_groups = _groups(design, effects.mean_by, memory)
        if design.mean_groups and len(design.mean_groups.labels) < 2:
            raise ModelError(f"mean_by={effects.mean_by!r} has one level. Leave it out.")
    parameters_allowance().spend(_n_parameters(design))
    return design


def _n_parameters(design: Design) -> int:
    """Those of a fit whose spline baselines use all their pieces."""

    def n_levels(groups: Groups | None) -> int:
        return len(groups.labels) if groups else 1

    total, size = 0, len(design.effect_names)
    for own in design.markers.values():
        family = own.marker.family
        others = len(family.levels) - 1 if isinstance(family, Ordinal) else len(own.parameter_names)
        total += len(own.fixed) + others
    for hazard in design.hazards.values():
        total += len(hazard.columns) + len(hazard.links)
        total += n_levels(hazard.strata) * hazard.event.baseline.n_parameters
    if isinstance(effects := design.specification.random_effects, Discrete):
        return total + effects.n_states * (size + 1)
    total += n_levels(design.covariance_groups) * int(np.tril(design.correlated).sum())
    return total + (n_levels(design.mean_groups) - 1) * size


def _marker(
    design: Design, marker: Marker, memory: Memory, n_columns: Allowance, n_effects: Allowance
) -> MarkerDesign:
    has_thresholds = isinstance(marker.family, Ordinal)
    formula = parse(marker.formula, force_intercept=has_thresholds)
    fixed = _columns(design, formula.expand(memory, n_columns))
    random = _columns(design, parse(marker.random).expand(memory, n_effects))
    if has_thresholds:
        del fixed[INTERCEPT]
    return MarkerDesign(marker, coded_response(marker, formula.response(), memory), fixed, random)


def _event(design: Design, name: str, memory: Memory, n_columns: Allowance) -> EventDesign:
    event = design.specification.processes[name]
    expansion = parse(event.formula, force_intercept=True).expand(memory, n_columns)
    del expansion[INTERCEPT]  # the baseline holds it
    columns: dict[str, Column] = {}
    links: dict[str, Link] = {}
    for label, factors in expansion.items():
        column = _column(design, label, [f for f in factors if not features(f)])
        if associated := [f for f in factors if features(f)]:
            links.update(links_for(design, label, associated[0], column))
        else:
            columns[label] = column
    for feature in features(*(f for factors in expansion.values() for f in factors)):
        check_form(design, feature)
    frailty = design.frailty_effect(name) if name in design.specification.frailties else None
    section = "events" if isinstance(event, Event) else "recurrent"
    return EventDesign(
        event, section, columns, links, _groups(design, event.strata, memory), frailty
    )


def _groups(design: Design, text: str | None, memory: Memory) -> Groups | None:
    if text is None:
        return None
    (codes,) = sources(*read_factor(grouping_factor(text), memory, is_name=False).columns.values())
    assert isinstance(codes, Category)
    return Groups(tuple(map(str, codes.levels)), _covariate(design, text, codes))


def _columns(design: Design, expansion: Columns) -> dict[str, Column]:
    return {name: _column(design, name, factors) for name, factors in expansion.items()}


def _column(design: Design, name: str, factors: list[Expression]) -> Column:
    """Splits a product into its time function and its covariate, and records both in the design."""
    time = Variable(design.specification.time)
    timed = [f for f in factors if any(source.name == time.name for source in sources(f))]
    function, rest = CONSTANT, [f for f in factors if f not in timed]
    if timed:
        design.of_time.setdefault(product(timed), name)
        function = time_function(product(timed))
    return Column(function, _covariate(design, name, product(rest)) if rest else None)


def _covariate(design: Design, name: str, expression: Expression) -> int:
    design.covariates.setdefault(expression, name)
    return design.covariate_places.setdefault(expression, len(design.covariate_places))
