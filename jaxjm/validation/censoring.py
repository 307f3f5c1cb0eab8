"""Outcomes after a landmark, and weights that make up for those that censoring hid.

A `Window` takes the probability of being uncensored from Kaplan and Meier's estimator, among those
at risk at the landmark; `weighting.py` has the alternative. At tied times, events come first.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from jaxjm.tables.cohort import Cohort
from jaxjm.tables.outcomes import observed_outcomes

ByPatient = Float[np.ndarray, " patients"]


class FollowUp:
    """The patients `rows`, in order of how long they were followed. Censored ones have cause -1."""

    def __init__(self, rows: np.ndarray, elapsed: np.ndarray, causes: np.ndarray) -> None:
        times = np.where(causes < 0, np.nextafter(elapsed, np.inf), elapsed)
        order = np.argsort(times)
        self.rows, self.times, self.causes = rows[order], times[order], causes[order]
        censored = np.flatnonzero(self.causes < 0)
        # For each distinct time of censoring: how many patients are done by then, and the hazard.
        lasts = np.flatnonzero(np.diff(self.times[censored], append=np.inf))
        self.n_done, counts = censored[lasts] + 1, np.diff(lasts, prepend=-1)
        self.n_beyond = len(rows) - self.n_done
        self.hazard = counts / (counts + self.n_beyond)
        self.uncensored = np.cumprod(np.append(1, 1 - self.hazard))
        # How many of those times come before each patient's own.
        self.n_passed = np.cumsum(np.bincount(self.n_done, minlength=len(rows) + 1)[:-1])

    @staticmethod
    def after(cohort: Cohort, start: np.ndarray, horizons: np.ndarray) -> "FollowUp":
        """Of those under observation at the landmark, and followed past it."""
        ended, events = observed_outcomes(cohort)
        is_float32 = cohort.covariate_column(str(cohort.model.event_time)).is_float32
        is_float32 |= cohort.landmark is not None and cohort.landmark.dtype == np.float32
        # A time that is meant to be the end of a window may be stored a little to either side.
        rounding = np.finfo(np.float32 if is_float32 else float).eps * 2 * ended
        elapsed, ends = ended - start, np.unique(np.append(0, horizons))
        nearest = ends[np.searchsorted((ends[1:] + ends[:-1]) / 2, elapsed)]
        elapsed = np.where(np.abs(elapsed - nearest) <= rounding, nearest, elapsed)
        rows = np.flatnonzero((elapsed > 0) & ~cohort.yet_to_enter)
        causes = (events @ np.arange(1, events.shape[1] + 1, dtype=np.int16)) - 1
        return FollowUp(rows, elapsed[rows], causes[rows])

    @property
    def outcomes(self) -> list[bytes]:
        """Equal for the same patients with the same outcomes."""
        return [x.tobytes() for x in (self.rows, self.times, self.causes)]

    def window(self, horizon: float) -> "Window":
        """Censoring at the horizon itself is inside it, unless that would leave nobody."""
        n_ended = int(np.searchsorted(self.times, np.nextafter(horizon, np.inf), "right"))
        if n_ended == len(self.rows):
            n_ended = int(np.searchsorted(self.times, horizon, "right"))
        return Window(self, n_ended)


@dataclass(frozen=True)
class Window:
    """The first `n_ended` patients had an event, or were censored, by the horizon."""

    follow_up: FollowUp
    n_ended: int

    @property
    def size(self) -> int:
        return len(self.follow_up.rows)

    @property
    def fault(self) -> str:
        """Why nothing can be estimated, if so."""
        if not self.size:
            return "nobody_at_risk"
        is_unseen = self.n_ended == self.size and self.follow_up.causes[-1] < 0
        return "horizon_past_follow_up" if is_unseen else ""

    @property
    def warnings(self) -> tuple[str, ...]:
        """The flags that qualify every estimate with these weights."""
        return ()

    @cached_property
    def weights(self) -> ByPatient:
        """Their mean is 1."""
        own, inside = self.follow_up, slice(self.n_ended)
        weights = np.empty(self.size)
        weights[inside] = (own.causes[inside] >= 0) / own.uncensored[own.n_passed[inside]]
        if self.n_ended < self.size:
            weights[self.n_ended :] = 1 / own.uncensored[self._n_censorings]
        return weights

    def cases(self, cause: int) -> Bool[np.ndarray, " patients"]:
        found = self.follow_up.causes == cause
        found[self.n_ended :] = False
        return found

    def influence(self, terms: ByPatient) -> ByPatient:
        """Each patient's on the mean of weighted terms, up to a constant.

        It includes what they do through the weights, by the derivative of the Kaplan-Meier curve.
        """
        own, inside, m = self.follow_up, slice(self.n_ended), self._n_censorings
        later = terms.sum() - np.cumsum(terms[inside])[own.n_done[:m] - 1]
        later /= own.n_beyond[:m]
        expected = np.cumsum(np.append(0, later * own.hazard[:m]))
        # A censored patient stands for the mean of those who were followed for longer.
        by_step = np.column_stack([-expected, np.append(later - expected[1:], 0)])
        found = terms - expected[-1]
        steps = 2 * own.n_passed[inside] + (own.causes[inside] < 0)
        found[inside] = terms[inside] + by_step.ravel()[steps]
        return found

    @cached_property
    def _n_censorings(self) -> int:
        return int(np.searchsorted(self.follow_up.n_done, self.n_ended, "right"))
