"""Codes a cohort's tables as arrays, by a model's frozen design."""

import numpy as np
from jaxtyping import Bool, Int

from jaxjm.design.covariates import code_covariates
from jaxjm.design.expressions import evaluate
from jaxjm.design.layout import Design
from jaxjm.design.markers import MarkerDesign
from jaxjm.design.measurements import Measured, measured
from jaxjm.design.ragged import Histories, Ragged
from jaxjm.design.readings import Reading, Readings
from jaxjm.design.syntax import quote_name
from jaxjm.design.time_functions import time_function
from jaxjm.design.visits import find_occurrences
from jaxjm.specification.events import Recurrent
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.measurements import check_long_labels

MAX_VISITS = 1_000_000
MAX_RESCORED_VISITS = 100_000  # where a whole record is scored again for each of its visits


def encode_cohort(design: Design, cohort: Cohort) -> tuple[Histories, Readings]:
    """Return the encoded records, and the numeric columns that they were computed from.

    `cohort` must have been through `resolve_duplicates`.
    """
    model = design.specification
    covariates, changes, extrapolated, covariate_readings = code_covariates(design, cohort)
    check_long_labels(cohort, [source.name for source in design.marker_sources])
    found = {name: measured(name, marker, cohort) for name, marker in design.markers.items()}
    seen = np.logical_or.reduce([~np.isnan(own.values) for own in found.values()])
    _check_time_functions(design, cohort, seen)
    markers = tuple(_ragged(name, design.markers[name], cohort, own) for name, own in found.items())
    recurrences = tuple(_recurrences(event, cohort, seen) for event in model.recurrent.values())
    if model.long is not None:
        n_visits = cohort.count(cohort.one_per_time(seen))
    else:
        n_visits = markers[0].counts if len(markers) == 1 else cohort.count(seen)
    entry = None if model.entry is None else cohort.entries[:, None]
    histories = Histories(covariates, markers, recurrences, changes, entry, n_visits, extrapolated)
    refuse_long_records(cohort, histories.lengths, MAX_VISITS)
    marker_readings = {
        column: Reading(values, cohort.who, cohort.times, rows.counts)
        for (name, marker), rows in zip(design.markers.items(), markers, strict=True)
        for column, values in found[name].columns.items()
        if marker.has_unbounded_values
    }
    return histories, Readings(marker_readings, covariate_readings, seen)


def refuse_long_records(
    cohort: Cohort, lengths: Int[np.ndarray, " patients"], most: int, where: str = ""
) -> None:
    cohort.patients.refuse(
        lengths > most,
        f"The visits are past the limit of {most:,} per patient{where}",
        f"Check that {cohort.model.id!r} tells patients apart, or average over longer intervals.",
    )


def _recurrences(event: Recurrent, cohort: Cohort, seen: Bool[np.ndarray, " visits"]) -> Ragged:
    happened = seen if event.column is None else find_occurrences(event.column, cohort)
    rows = happened & (cohort.times > cohort.entries[cohort.who])
    if event.column is None or cohort.model.long is not None:  # one visit may have several rows
        rows = cohort.one_per_time(rows)
    return Ragged.of(cohort.count(rows), cohort.times[rows], cohort.times[rows])


def _check_time_functions(
    design: Design, cohort: Cohort, seen: Bool[np.ndarray, " visits"]
) -> None:
    """A logarithm or a root fails at the earliest or the latest visit, if at any."""
    times = cohort.times if seen.all() else cohort.times[seen]
    extremes = np.array([times.min(), times.max()] if len(times) else [])
    in_markers = {c.time for marker in design.markers.values() for c in marker.columns}
    for expression, name in design.of_time.items():
        if (
            time_function(expression) in in_markers
            and not np.isfinite(evaluate(expression, lambda _: extremes)).all()
        ):
            cohort.visits.refuse(
                seen & ~np.isfinite(evaluate(expression, lambda _: cohort.times)),
                f"The term {name!r} is not finite at the visit time {cohort.time_name!r}",
                "Correct those times, or change the formula, as in "
                f"log({quote_name(cohort.time_name)} + 1).",
            )


def _ragged(name: str, design: MarkerDesign, cohort: Cohort, found: Measured) -> Ragged:
    seen, serial = ~np.isnan(found.values), design.marker.serial
    kept = cohort.in_time_order(seen) if serial else slice(None) if seen.all() else seen
    if serial and not serial.measurement_error:
        cohort.visits.refuse(
            seen & ~cohort.one_per_time(seen),
            f"The marker {name!r}, whose serial correlation has no measurement error, is measured "
            f"twice at one time {cohort.time_name!r}",
            "Keep one measurement, or use Autoregressive(measurement_error=True).",
        )
    extra = None if found.extra is None else found.extra[kept]
    return Ragged.of(cohort.count(seen), cohort.times[kept], found.values[kept], extra)
