"""Codes a cohort's covariates, and the changes in those that vary with time."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxjm.design.expressions import Category, Source, Variable, evaluate, outside_knots
from jaxjm.design.layout import Design
from jaxjm.design.ragged import Ragged
from jaxjm.design.readings import Reading
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.columns import Column
from jaxjm.tables.paths import Paths


class Covariates(NamedTuple):
    """The first values, any later ones, and who has one outside a spline's bounds."""

    first: Float[np.ndarray, "patients covariates"]
    changes: tuple[Ragged, ...]
    extrapolated: Bool[np.ndarray, " patients"]
    readings: dict[str, Reading]


def column_reader(source: Source) -> Callable[[Column], np.ndarray]:
    if isinstance(source, Category):
        return lambda column: column.codes(source.levels)
    return Column.numbers


def reader(cohort: Cohort, paths: Paths | None = None) -> Callable[[Source], np.ndarray]:
    """Reads each covariate once, with a value for every patient or for every step of `paths`."""

    @cache
    def read(source: Source) -> np.ndarray:
        if paths is not None and source.name in cohort.model.time_varying:
            return paths.values(source.name, column_reader(source))
        values = cohort.covariate(source.name, column_reader(source))
        return values if paths is None else values[paths.who]

    return read


def code_covariates(design: Design, cohort: Cohort) -> Covariates:
    varying = design.specification.time_varying
    paths = Paths.of(cohort, varying) if varying else None
    read = reader(cohort, paths)
    owners = cohort.patients.take(paths.who) if paths else cohort.patients
    coded = np.empty((len(owners), len(design.covariates)))
    for k, (expression, name) in enumerate(design.covariates.items()):
        coded[:, k] = evaluate(expression, read)
        owners.refuse(
            ~np.isfinite(coded[:, k]),
            f"The covariate {name!r} is not finite",
            "Correct those values, or the formula.",
        )
    outside = np.zeros(len(owners), bool) | outside_knots(tuple(design.covariates), read)
    readings = _collect_readings(design, cohort, paths, read)
    if paths is None:
        return Covariates(coded, (), outside, readings)
    kept = paths.changes(coded) & (paths.times > -np.inf)
    counts = np.bincount(paths.who[kept], minlength=cohort.size)
    changes = tuple(Ragged.of(counts, paths.times[kept], values) for values in coded[kept].T)
    extrapolated = np.bincount(paths.who[outside], minlength=cohort.size) > 0
    return Covariates(coded[paths.times == -np.inf], changes, extrapolated, readings)


def _collect_readings(
    design: Design, cohort: Cohort, paths: Paths | None, read: Callable[[Source], np.ndarray]
) -> dict[str, Reading]:
    """Return each numeric covariate's value at entry, and any later change in it."""
    numeric = [source for source in design.covariate_sources if isinstance(source, Variable)]
    if paths is None:
        times, counts = (np.broadcast_to(x, cohort.size) for x in (-np.inf, 1))
        patient_indices = np.arange(cohort.size)
        return {x.name: Reading(read(x), patient_indices, times, counts) for x in numeric}
    readings = {}
    for source in numeric:
        # A patient who has yet to enter may have a placeholder value.
        rows = paths.changes(read(source)[:, None]) & ~cohort.yet_to_enter[paths.who]
        counts = np.bincount(paths.who[rows], minlength=cohort.size)
        readings[source.name] = Reading(
            read(source)[rows], paths.who[rows], paths.times[rows], counts
        )
    return readings
