"""Whole records, with their outcomes, as the arrays that the marginal likelihood takes."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxjm.design.coding import encode_cohort
from jaxjm.design.inputs import tables_for
from jaxjm.design.layout import Design, make_design
from jaxjm.design.markers import MarkerDesign
from jaxjm.design.memory import Learnt
from jaxjm.design.ragged import NARROWEST, WIDENING, Histories, Ragged, by_width, width_class
from jaxjm.design.training import TrainingSample
from jaxjm.design.visits import find_recorded_visits, resolve_duplicates
from jaxjm.errors import ArgumentError, DataError, ModelError
from jaxjm.execution.parts import Parts, Whole, the_one
from jaxjm.kernels import Outcomes
from jaxjm.kernels.columns import time_functions
from jaxjm.kernels.records import Records
from jaxjm.kernels.visits import CompactVisits
from jaxjm.specification.events import Weibull
from jaxjm.specification.joint import Specification
from jaxjm.tables.cohort import Cohort, with_ties
from jaxjm.tables.outcomes import observed_outcomes
from jaxjm.tables.policy import DEFAULT_POLICY, InputPolicy

CELLS_PER_CHUNK = 2**22

Weighted = tuple[Cohort, Float[np.ndarray, " patients"]]


@dataclass(frozen=True)
class Study:
    """A cohort, coded by a design. `n_dropped` counts the visits that came after follow-up.

    `compact` stands in for the visits of each marker that cannot tell the difference.
    """

    design: Design
    cohort: Cohort
    histories: Histories
    compact: tuple[CompactVisits | None, ...]
    ended: Float[np.ndarray, " patients"]
    events: Bool[np.ndarray, "patients events"]
    weights: Float[np.ndarray, " patients"]
    n_dropped: int

    @cached_property
    def widths(self) -> Int[np.ndarray, " patients"]:
        """What each patient's rows are padded to. Each width is compiled, so most share one."""
        histories = self.histories
        padded = [own for own, x in zip(histories.markers, self.compact, strict=True) if x is None]
        counts = [own.counts for own in (*padded, *histories.recurrences, *histories.changes[:1])]
        lengths = np.maximum.reduce([np.zeros(self.cohort.size, int), *counts])
        common = min(lengths.max(), WIDENING * max(NARROWEST, int(lengths.mean())))
        return width_class(lengths.clip(min=common))

    def take(self, rows: Int[np.ndarray, " rows"]) -> Records:
        """Patients of one width."""
        width, pick = int(self.widths[rows[0]]), partial(np.take, indices=rows, axis=0)
        visits = tuple(
            own.padded(rows, width) if compact is None else jax.tree.map(pick, compact)
            for own, compact in zip(self.histories.markers, self.compact, strict=True)
        )
        outcomes = Outcomes(self.ended[rows], self.events[rows])
        return self.histories.with_visits(rows, width, visits), outcomes

    def occurrences(self, name: str) -> tuple[Float[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """When an event or a recurrent event happened, and to whom."""
        k = list(self.design.hazards).index(name)
        if k < self.events.shape[1]:
            return self.ended[self.events[:, k]], np.flatnonzero(self.events[:, k])
        own = self.histories.recurrences[k - self.events.shape[1]]
        return own.times[: own.counts.sum()], own.owners


class Followed(NamedTuple):
    """A cohort up to the end of each patient's follow-up, before there is a design."""

    cohort: Cohort
    ended: Float[np.ndarray, " patients"]
    events: Bool[np.ndarray, "patients events"]
    weights: Float[np.ndarray, " patients"]
    n_dropped: int


def code_study(
    model: Specification | Design,
    visits: Any,
    patients: Any,
    weights: str | None = None,
    *,
    drop_late_visits: bool = False,
    policy: InputPolicy = DEFAULT_POLICY,
) -> Study:
    """A specification learns its design from the tables. A design is used as it stands."""
    visits, patients = tables_for(model, visits, patients, weights)
    tables = Whole((visits, patients))
    return the_one(code_parts(model, tables, weights, drop_late_visits, policy)[1])


def code_parts(
    model: Specification | Design,
    tables: Parts[tuple[Any, Any]],
    weights: str | None,
    drop_late_visits: bool,
    policy: InputPolicy = DEFAULT_POLICY,
) -> tuple[Design, Parts[Study]]:
    """One design for all the pairs of tables, and a study for each pair that has a patient."""
    specification = model.specification if isinstance(model, Design) else model
    joined = tables.keep(partial(_weighted, specification, policy, weights))
    weighted = _with_patients(joined, weights)
    followed = weighted.keep(partial(_followed, drop_late_visits))
    design = model if isinstance(model, Design) else _learn_design(model, followed)
    return design, followed.keep(partial(_coded, design))


def _followed(drop_late_visits: bool, weighted: Weighted) -> Followed:
    joined, weights = weighted
    ended, events = observed_outcomes(joined)
    _check_events_at_zero(joined, ended, events)
    as_stored = joined.covariate_column(str(joined.model.event_time)).is_float32
    end = ended.astype(np.float32) if as_stored else ended
    if not drop_late_visits:
        _refuse_late_visits(joined, end)
    cohort = joined.until(end)
    n_dropped = (len(joined.times) - len(cohort.times)) * drop_late_visits
    return Followed(resolve_duplicates(cohort), ended, events, weights, n_dropped)


def _learn_design(specification: Specification, followed: Parts[Followed]) -> Design:
    learnt = Learnt(follow_up=float(max(followed.map(lambda own: own.ended.max()))))
    cohorts = followed.keep(attrgetter("cohort"))
    design = make_design(specification, learnt, partial(TrainingSample, cohorts, to_fit=True))
    _refuse_outcomes_as_covariates(design)
    return design


def _coded(design: Design, followed: Followed) -> Study:
    histories = encode_cohort(design, followed.cohort)[0]
    pairs = zip(design.markers.values(), histories.markers, strict=True)
    compact = tuple(
        compacted(marker, own, histories) if _can_compact(design, marker) else None
        for marker, own in pairs
    )
    return Study(design, histories=histories, compact=compact, **followed._asdict())


def _check_events_at_zero(
    cohort: Cohort, ended: np.ndarray, events: Bool[np.ndarray, "..."]
) -> None:
    for k, event in enumerate(cohort.model.events.values()):
        if isinstance(event.baseline, Weibull):
            cohort.patients.refuse(
                events[:, k] & (ended == 0),
                f"A Weibull baseline allows no event at time 0, but {cohort.model.event_time!r} "
                "shows one",
                "Give those a small positive time, such as half a day, or use another baseline.",
            )


def _refuse_late_visits(cohort: Cohort, end: np.ndarray) -> None:
    """A row that measures nothing, such as a missed appointment, may come at any time."""
    own_end = end[cohort.who]
    late = with_ties(cohort.times, cohort.float32_times, own_end) > own_end
    if late.any():
        cohort.visits.refuse(
            late & find_recorded_visits(cohort),
            f"The visit time {cohort.time_name!r} is after the end of follow-up "
            f"{cohort.model.event_time!r}",
            "Correct those times, and check that both have one unit; or leave such visits out "
            "with drop_late_visits=True (--drop-late-visits).",
        )


def _refuse_outcomes_as_covariates(design: Design) -> None:
    model = design.specification
    for source in design.covariate_sources:
        if source.name in (model.event_time, model.status):
            raise ModelError(
                f"A formula uses the outcome column {source.name!r} as a covariate, but it is not "
                f"known at entry. Leave it out; time in a formula is {model.time!r}."
            )


def _weighted(
    specification: Specification, policy: InputPolicy, name: str | None, tables: tuple[Any, Any]
) -> Weighted:
    """The patients whose weight is positive, and their weights."""
    cohort = Cohort.join(*tables, specification, policy)
    if name is None:
        return cohort, np.ones(cohort.size)
    if not isinstance(name, str):
        raise ArgumentError(
            f"weights must be the name of a column about patients, not a {type(name).__name__}."
        )
    weights = cohort.covariate(name)
    cohort.require_sizes(weights, f"The weight {name!r}", "a weight")
    return (cohort if weights.all() else cohort.only(weights > 0)), weights[weights > 0]


def _with_patients(weighted: Parts[Weighted], name: str | None) -> Parts[Weighted]:
    """If no part has any, the first stays, so that its lack of outcomes is reported."""
    filled = np.flatnonzero(weighted.map(lambda own: own[0].size)).tolist()
    if not filled and name is not None:
        raise DataError(f"Every weight in {name!r} is 0. Give some patients a positive one.")
    return weighted.only(filled or [0])


def _can_compact(design: Design, marker: MarkerDesign) -> bool:
    return marker.family is None and marker.marker.serial is None and not design.varying


def compacted(marker: MarkerDesign, measured: Ragged, histories: Histories) -> CompactVisits:
    functions = time_functions(marker.columns)
    n_columns, n = len(functions) + 1, len(measured.counts)
    n_rows = min(n_columns, measured.counts.max(initial=1))
    triangles = np.zeros((n_columns, n, n_rows))
    for width, group in by_width(np.arange(n), histories.lengths).items():
        n_chunks = math.ceil(len(group) * width * n_columns / CELLS_PER_CHUNK)
        for rows in np.array_split(group, n_chunks):
            visits: Any = measured.padded(rows, width)
            columns = np.stack([*(f(visits.times) for f in functions), visits.values], -1)
            triangle: Any = np.linalg.qr(np.where(visits.mask[..., None], columns, 0), mode="r")
            triangles[:, rows, : triangle.shape[1]] = np.moveaxis(triangle[:, :n_rows], -1, 0)
    return CompactVisits(functions, tuple(triangles), measured.counts[:, None].astype(float))
