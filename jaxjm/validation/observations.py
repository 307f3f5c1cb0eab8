"""Reads the covariates and marker values that were observed from the landmark onwards."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxjm.design.covariates import column_reader
from jaxjm.design.expressions import Category, Expression, Source, evaluate, sources
from jaxjm.design.layout import Design
from jaxjm.design.measurements import measured
from jaxjm.design.ragged import Ragged, distinct_times
from jaxjm.specification.markers import Binomial
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.paths import Paths
from jaxjm.validation.censoring import FollowUp

MAX_GROUP_COLUMNS = 32  # indicators for the most frequent levels of a stratum or group
ROUNDING = 2.5e-7  # relative: enough for times that were stored in float32


@dataclass(frozen=True)
class Observations:
    """Each patient's row at the landmark, and then a row for each later observation time.

    Patients are in the order of the `FollowUp`, and `times` count from the landmark. A row holds
    the latest values, with NaN where there is none. `is_complete` is false if the tables lack a
    column of the model.
    """

    patient_indices: Int[np.ndarray, " rows"]
    times: Float[np.ndarray, " rows"]
    fixed_covariates: list[Float[np.ndarray, " patients"]]
    varying_covariates: list[Float[np.ndarray, " rows"]]
    markers: list[Float[np.ndarray, " rows"]]
    is_complete: bool


def read_observations(
    design: Design, at_landmark: Cohort, follow_up: FollowUp, horizon: float
) -> Observations:
    """Read the patients at risk, up to `horizon` or the end of their follow-up.

    `at_landmark` is the result of `Cohort.until` at the landmark.
    """
    assert at_landmark.whole is not None and at_landmark.landmark is not None
    landmarks = np.broadcast_to(at_landmark.landmark.astype(float), at_landmark.size)
    cutoffs = np.full(at_landmark.size, -np.inf)
    cutoffs[follow_up.rows] = landmarks[follow_up.rows] + np.minimum(follow_up.times, horizon)
    cohort = at_landmark.whole.until(cutoffs * (1 + ROUNDING))
    expressions = [x for x in design.covariates if all(cohort.has(s.name) for s in sources(x))]
    marker_names = [name for name in design.markers if _has_marker(design, cohort, name)]
    fixed, varying = _read_covariates(expressions, at_landmark, cohort, cutoffs > -np.inf)
    series = [
        Ragged.of(x.counts, (x.times[: x.counts.sum()] - landmarks[x.owners]).clip(0), x.values)
        for x in (*varying, *(_read_marker(design, cohort, name) for name in marker_names))
    ]
    patient_indices, times = _list_rows(series, cohort.size)
    latest_rows = [x.latest(patient_indices, times) for x in series]
    order, counts = _order_rows(patient_indices, follow_up.rows, cohort.size)
    columns = [
        np.where(rows >= 0, x.values[rows], np.nan)[order]
        for x, rows in zip(series, latest_rows, strict=True)
    ]
    return Observations(
        np.repeat(np.arange(len(counts)), counts),
        times[order],
        [x[follow_up.rows] for x in (landmarks, *fixed)],
        columns[: len(varying)],
        columns[len(varying) :],
        (len(expressions), len(marker_names)) == (len(design.covariates), len(design.markers)),
    )


def _has_marker(design: Design, cohort: Cohort, name: str) -> bool:
    long, marker = cohort.model.long, design.markers[name]
    responses = [long.name, long.value] if long else [s.name for s in sources(marker.response)]
    family = marker.marker.family
    options = (getattr(family, option, None) for option in ("trials", "lower", "upper"))
    return all(x in cohort.visits for x in responses) and all(
        cohort.has(x) for x in options if isinstance(x, str)
    )


def _read_marker(design: Design, cohort: Cohort, name: str) -> Ragged:
    """Return the response in time order; for a binomial marker, the proportion of successes."""
    response = measured(name, design.markers[name], cohort)
    values = response.values
    if isinstance(design.markers[name].marker.family, Binomial):
        assert response.extra is not None
        values = values / np.where(response.extra > 0, response.extra, np.nan)
    is_measured = ~np.isnan(values)
    counts = cohort.count(is_measured)
    return Ragged.of(counts, cohort.times[is_measured], values[is_measured]).in_time_order()


def _read_covariates(
    expressions: list[Expression],
    at_landmark: Cohort,
    cohort: Cohort,
    is_at_risk: Bool[np.ndarray, " patients"],
) -> tuple[list[np.ndarray], list[Ragged]]:
    """Return the covariates that are constant in time, and the paths of the others."""
    varying_names = [name for name in cohort.model.time_varying if cohort.has(name)]
    paths = Paths.of(cohort, varying_names)

    @cache
    def read_fixed(source: Source) -> np.ndarray:
        return at_landmark.per_patient(source.name, column_reader(source), is_at_risk)

    @cache
    def read_path(source: Source) -> np.ndarray:
        if source.name in varying_names:
            return paths.values(source.name, column_reader(source))
        return read_fixed(source)[paths.who]

    fixed: list[np.ndarray] = []
    varying: list[Ragged] = []
    for expression in expressions:
        if any(source.name in varying_names for source in sources(expression)):
            counts = np.bincount(paths.who, minlength=cohort.size)
            columns = _encode_covariate(expression, evaluate(expression, read_path))
            varying += (Ragged.of(counts, paths.times, values) for values in columns)
        else:
            fixed += _encode_covariate(expression, evaluate(expression, read_fixed))
    return fixed, varying


def _encode_covariate(expression: Expression, values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the values or, for the level indices of a stratum or group, their indicators."""
    if not isinstance(expression, Category):
        yield np.where(np.isfinite(values), values, np.nan)
        return
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    for level in levels[np.argsort(-counts, kind="stable")[:MAX_GROUP_COLUMNS]]:
        yield (values == level).astype(float)


def _list_rows(series: list[Ragged], patient_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the patient index and time of each row: 0, and then each distinct later time."""
    later = [(x.owners[x.times[: x.counts.sum()] > 0], x.times[x.times > 0]) for x in series]
    patient_indices, times = distinct_times((np.zeros(0, int), np.zeros(0)), *later)
    all_patients = np.arange(patient_count)
    first_rows = np.searchsorted(patient_indices, all_patients)
    return np.insert(patient_indices, first_rows, all_patients), np.insert(times, first_rows, 0)


def _order_rows(
    patient_indices: np.ndarray, selected_patients: np.ndarray, patient_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `selected_patients` in that order, and each one's row count."""
    all_counts = np.bincount(patient_indices, minlength=patient_count)
    counts = all_counts[selected_patients]
    shifts = all_counts.cumsum()[selected_patients] - counts.cumsum()
    return np.repeat(shifts, counts) + np.arange(counts.sum()), counts
