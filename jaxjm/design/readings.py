"""The numeric columns that a design read from a cohort, before any formula transformed them."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int


class Reading(NamedTuple):
    """One column's values, NaN where missing.

    Attributes:
        values: One for each visit, patient, or step of a time-varying covariate.
        patient_indices: The patient of each value.
        times: When each value was recorded; minus infinity for one that is known at entry.
        counts: The number of values of each patient that are not missing.
    """

    values: Float[np.ndarray, " rows"]
    patient_indices: Int[np.ndarray, " rows"]
    times: Float[np.ndarray, " rows"]
    counts: Int[np.ndarray, " patients"]


class Readings(NamedTuple):
    """Readings by column name. `is_measured` marks the visits that have a measurement."""

    markers: dict[str, Reading]
    covariates: dict[str, Reading]
    is_measured: Bool[np.ndarray, " visits"]
