"""What a cohort's visits measured, whether its table is wide or long."""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float

from jaxjm.errors import listing
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.columns import Column


def measurement(cohort: Cohort, name: str) -> Column:
    """The visits' column of that name or, in a long table, the values with that label."""
    if cohort.model.long is None:
        return cohort.visits.column(name)
    column = cohort.visits.column(cohort.model.long.value)
    return replace(
        column, stored=pc.if_else(pc.equal(cohort.long_labels, name), column.values, None)
    )


def check_long_labels(cohort: Cohort, used: list[str]) -> None:
    """Every value in a long table must be of a marker that is used, or knowingly ignored."""
    if (long := cohort.model.long) is None:
        return
    known = pc.is_in(cohort.long_labels, pa.array([*used, *long.ignore], pa.large_string()))
    unknown = pc.and_not(pa.array(~cohort.visits.column(long.value).is_missing), known)
    cohort.visits.column(long.name).refuse(
        unknown,
        f"which is not one of the model's markers ({listing(used, 20)}),",
        "Correct those labels, or list them in Long(ignore=[...]).",
    )


def has_values(cohort: Cohort, names: Iterable[str]) -> Bool[np.ndarray, " visits"]:
    """The visits at which none of these measurements is missing."""
    missing = (measurement(cohort, name).is_missing for name in names)
    return ~reduce(np.logical_or, missing, np.zeros(len(cohort.who), bool))


def per_visit(
    cohort: Cohort, given: float | str, needed: Bool[np.ndarray, " visits"]
) -> Float[np.ndarray, " visits"]:
    """A number or a column, at each visit. Where the visit has no value, its patient's."""
    if not isinstance(given, str):
        return np.full(len(cohort.who), float(given))
    cohort.require(given)
    values = np.full(len(cohort.who), np.nan)
    if given in cohort.visits:
        values = cohort.visits.column(given).numbers()
    if cohort.has_patients_table and given in cohort.patients:
        own = cohort.patients.column(given).numbers()[cohort.who]
        values = np.where(np.isnan(values), own, values)
    cohort.visits.refuse(
        needed & np.isnan(values), f"The column {given!r} is missing", "Fill it in."
    )
    return values
