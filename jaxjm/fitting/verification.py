"""Finds the patients whose whole-record integrals missed a tolerance, and reports them."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jaxjm.errors import FitWarning, listing
from jaxjm.fitting.integration import Integration, Kernel
from jaxjm.kernels import Model
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.results import Flag, flag_text


def find_unconverged_patients(
    integration: Integration,
    kernel: Kernel,
    model: Model,
    differ: Callable[[Any, Any], Bool[np.ndarray, " rows"]],
) -> Bool[np.ndarray, " patients"]:
    """Select the patients for whom the two finest rules `differ`.

    Call it after `Integration.refine`, which verifies every rule except the finest.
    """
    is_finest = integration.rungs == len(integration.ladder) - 1
    is_unconverged = np.zeros_like(is_finest)
    for rows in integration.compare(
        kernel, model, lambda rows, *pair: rows[differ(*pair)], integration.rungs - 1, is_finest
    ):
        is_unconverged[rows] = True
    return is_unconverged


def warn_of_flagged_patients(
    cohort: Cohort, flags: Int[np.ndarray, " patients"], quantity: str
) -> None:
    """Issue a `FitWarning` for a result that has no `flag` column, if any patient has a flag."""
    if len(rows := np.flatnonzero(flags)):
        warnings.warn(
            f"{quantity} of {len(rows):,} patient(s) ({cohort.model.id} "
            f"{listing(cohort.ids.take(rows[:10]).to_pylist())}) may be inaccurate: "
            f"{flag_text(np.bitwise_or.reduce(flags))}. Check their records for extreme values, "
            "or use fewer random terms.",
            FitWarning,
            stacklevel=3,
        )


def get_integration_flags(
    has_failed: Bool[np.ndarray, " rows"], has_converged: Bool[np.ndarray, " rows"]
) -> Int[np.ndarray, " rows"]:
    missed_tolerance = ~has_converged & ~has_failed
    return Flag.NUMERICAL_FAILURE.where(has_failed) | Flag.TOLERANCE_NOT_MET.where(missed_tolerance)
