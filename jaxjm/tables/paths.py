"""Time-varying covariates, as each patient's first values and their later changes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxjm.errors import DataError
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.columns import Column, folded


@dataclass(frozen=True)
class Paths:
    """Its steps are each patient's start, at time minus infinity, and then their rows in order."""

    cohort: Cohort
    rows: Int[np.ndarray, " rows"]

    @staticmethod
    def of(cohort: Cohort, names: Sequence[str]) -> "Paths":
        filled = np.zeros(len(cohort.who), bool)
        for name in names:
            cohort.require(name)
            if name in cohort.visits:  # text such as NA may be a level, so its reader decides
                filled |= cohort.visits.column(name).stored.is_valid().to_numpy(False)
            else:
                _refuse_other_case(cohort, name)
        return Paths(cohort, cohort.in_time_order(filled & ~np.isnan(cohort.times)))

    @cached_property
    def who(self) -> Int[np.ndarray, " steps"]:
        return self._with_starts(np.arange(self.cohort.size), self.cohort.who[self.rows])

    @cached_property
    def times(self) -> Float[np.ndarray, " steps"]:
        return self._with_starts(np.full(self.cohort.size, -np.inf), self.cohort.times[self.rows])

    def values(
        self, name: str, read: Callable[[Column], np.ndarray]
    ) -> Float[np.ndarray, " steps"]:
        """The last value recorded, at each step."""
        cohort, visits = self.cohort, self.cohort.visits.take(self.rows)
        recorded = read(visits.column(name)) if name in visits else np.full(len(visits), np.nan)
        known = np.flatnonzero(~np.isnan(recorded))
        rows = self.rows[known]
        who, times, values = cohort.who[rows], cohort.times[rows], recorded[known]
        visits.take(known[1:]).refuse(
            (np.diff(who) == 0) & (np.diff(times) == 0) & (np.diff(values) != 0),
            f"The time-varying covariate {name!r} has two values at one time",
            "Keep one of them.",
        )
        earliest = (np.diff(who, prepend=-1) != 0) & (times <= cohort.entries[who])
        first = np.full(cohort.size, np.nan)
        first[who[earliest]] = values[earliest]
        steps = self._with_starts(self._completed(name, read, first), recorded)
        return steps[np.maximum.accumulate(np.arange(len(steps)) * ~np.isnan(steps))]

    def changes(self, values: Float[np.ndarray, "steps columns"]) -> Bool[np.ndarray, " steps"]:
        """The starts, and the steps that leave the values other than they were before that time."""
        last = np.flatnonzero(
            np.append((self.times[1:] != self.times[:-1]) | (np.diff(self.who) != 0), True)
        )
        found = self.times == -np.inf
        found[last[1:]] |= (values[last[1:]] != values[last[:-1]]).any(1)
        return found

    def _completed(
        self, name: str, read: Callable[[Column], np.ndarray], first: np.ndarray
    ) -> np.ndarray:
        """Missing first values come from the patients table, or from a row with no time."""
        cohort, lacking = self.cohort, np.isnan(first)
        if cohort.has_patients_table and name in cohort.patients:
            first[lacking] = read(cohort.patients.take(np.flatnonzero(lacking)).column(name))
        if name in cohort.visits:
            who, values = self._untimed(name, read)
            first[who] = values
        known = ~np.isnan(first)
        cohort.patients.refuse(
            ~known & ~cohort.yet_to_enter,
            f"The time-varying covariate {name!r} has no value at or before entry",
            "Add a row at entry (time 0 by default), or give it in the patients table.",
        )
        # Those yet to enter get no risk, so any valid value will do.
        return np.where(known, first, first[known][0] if known.any() else 1)

    def _untimed(self, name: str, read: Callable[[Column], np.ndarray]) -> tuple[np.ndarray, ...]:
        """Without a patients table, someone with no visit has one row, with no time."""
        cohort, untimed = self.cohort, np.isnan(self.cohort.times)
        values = np.full(len(untimed), np.nan)
        values[untimed] = read(cohort.visits.take(np.flatnonzero(untimed)).column(name))
        recorded, alone = ~np.isnan(values), (cohort.count(np.ones_like(untimed)) == 1)[cohort.who]
        cohort.require_times(recorded & (cohort.has_patients_table | ~alone))
        return cohort.who[recorded], values[recorded]

    def _with_starts(self, by_patient: np.ndarray, by_row: np.ndarray) -> np.ndarray:
        starts = np.searchsorted(self.cohort.who[self.rows], np.arange(self.cohort.size))
        return np.insert(by_row.astype(by_patient.dtype), starts, by_patient)


def _refuse_other_case(cohort: Cohort, name: str) -> None:
    """Otherwise the patients table's value would hold for ever."""
    for other in cohort.visits.frame.columns:
        if folded(str(other)) == folded(name):
            raise DataError(
                f"The visits have a column {other!r}, and none for the time-varying covariate "
                f"{name!r}. Rename it."
            )
