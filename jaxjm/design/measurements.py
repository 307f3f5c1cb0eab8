"""Codes one marker's measurements, and checks them against its family."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxjm.design.covariates import column_reader
from jaxjm.design.expressions import evaluate, sources
from jaxjm.design.markers import MarkerDesign
from jaxjm.errors import listing
from jaxjm.specification.markers import Binomial, CensoredGaussian
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.measurements import measurement, per_visit

ByVisit = Float[np.ndarray, " visits"]


class Measured(NamedTuple):
    """The response at each visit, NaN where it was not measured; and its family's `extra`.

    `columns` has the values that the response was computed from, by column name.
    """

    values: ByVisit
    extra: ByVisit | None
    columns: dict[str, ByVisit]


def measured(name: str, design: MarkerDesign, cohort: Cohort) -> Measured:
    inputs = {s: column_reader(s)(measurement(cohort, s.name)) for s in sources(design.response)}
    missing = np.logical_or.reduce([np.isnan(values) for values in inputs.values()])
    subject = f"The marker {name!r}, from {listing(source.name for source in inputs)},"
    cohort.require_times(~missing)
    family, extra = design.marker.family, None
    if isinstance(family, CensoredGaussian):
        ((source, raw),) = inputs.items()
        inputs[source], extra = _censored(design, raw, *limits(family, cohort, ~missing))
    elif isinstance(family, Binomial):
        extra = trials(family, cohort, ~missing)
    values = evaluate(design.response, inputs.__getitem__)
    cohort.visits.refuse(
        ~(missing | np.isfinite(values)),
        f"{subject} is not finite",
        "Correct those values, leave them empty, or change the formula (log(0) is a common cause).",
    )
    if design.family is not None:
        cohort.visits.refuse(
            ~(missing | design.family.allows(np.where(missing, 0, values), extra)),
            f"{subject} is not {design.family.support}",
            f"Correct those values, or choose another family than {type(family).__name__}.",
        )
    columns = {source.name: column for source, column in inputs.items()}
    if missing.any():
        values = np.where(missing, np.nan, values)
        columns = {name: np.where(missing, np.nan, column) for name, column in columns.items()}
    return Measured(values, extra, columns)


def trials(family: Binomial, cohort: Cohort, needed: np.ndarray) -> ByVisit:
    counts = per_visit(cohort, family.trials, needed)
    with np.errstate(invalid="ignore"):
        faulty = needed & ~((counts >= 0) & (counts % 1 == 0))
    cohort.visits.refuse(
        faulty, f"The trials {family.trials!r} are not a whole number of 0 or more", "Correct them."
    )
    return counts


def limits(family: CensoredGaussian, cohort: Cohort, needed: np.ndarray) -> tuple[ByVisit, ByVisit]:
    lower = per_visit(cohort, -np.inf if family.lower is None else family.lower, needed)
    upper = per_visit(cohort, np.inf if family.upper is None else family.upper, needed)
    cohort.visits.refuse(
        needed & ~(lower < upper),
        f"The lower limit {family.lower!r} is not below the upper limit {family.upper!r}",
        "Correct the limits.",
    )
    return lower, upper


def _censored(
    design: MarkerDesign, raw: ByVisit, lower: ByVisit, upper: ByVisit
) -> tuple[Any, Any]:
    """Values moved to the limit that they are past, and on which side the response then lies."""
    values, side = np.clip(raw, lower, upper), 1.0 * (raw >= upper) - (raw <= lower)
    return values, side * direction(design, values)


def direction(design: MarkerDesign, raw: ByVisit) -> ByVisit:
    """-1 where the response falls as its column rises, and else 1."""
    with np.errstate(invalid="ignore"):
        nudged = raw + 1e-6 * np.where(raw == 0, 1, np.abs(raw))
        rise = design.response_at(nudged) - design.response_at(raw)
    return np.where(rise < 0, -1, 1)
