"""Marker families for a `reference.Truth`, and tables drawn from one, without the library.

A family's `log_density` takes one patient's measurements, with a row of `m` for each value of the
random effects. Its `draw` takes the visits of all patients at once, in order of patient.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special, stats

CELLS = 300  # of follow-up, in each of which the rates are held at their midpoint values


@dataclass(frozen=True)
class Independent:
    distribution: object  # from scipy.stats
    arguments: Callable  # (m, w) -> its arguments

    def log_density(self, y, m, t, w):
        density = getattr(self.distribution, "logpmf", None) or self.distribution.logpdf
        return density(y, *self.arguments(m, w)).sum(axis=1)

    def draw(self, rng, m, t, w):
        return self.distribution.rvs(*self.arguments(m, w), random_state=rng)


@dataclass(frozen=True)
class Censored:
    sigma: float
    lower: float
    upper: float

    def log_density(self, y, m, t, w):
        below = stats.norm.logcdf(self.lower, m, self.sigma)
        above = stats.norm.logsf(self.upper, m, self.sigma)
        between = stats.norm.logpdf(y, m, self.sigma)
        return np.select([y <= self.lower, y >= self.upper], [below, above], between).sum(axis=1)

    def draw(self, rng, m, t, w):
        return rng.normal(m, self.sigma).clip(self.lower, self.upper)


@dataclass(frozen=True)
class Ordinal:
    """Levels are numbered from 0."""

    thresholds: list[float]

    def log_density(self, y, m, t, w):
        edges = np.array([-np.inf, *self.thresholds, np.inf])
        lo, hi = edges[y.astype(int)], edges[y.astype(int) + 1]
        # expit(hi - m) - expit(lo - m), as a product, which does not cancel.
        terms = special.log_expit(hi - m) + special.log_expit(m - lo) + np.log(-np.expm1(lo - hi))
        return terms.sum(axis=1)

    def draw(self, rng, m, t, w):
        return np.searchsorted(self.thresholds, rng.logistic(m))


@dataclass(frozen=True)
class Serial:
    serial_sigma: float
    range: float
    sigma: float = 0.0

    def root(self, t):
        correlation = np.exp(-np.abs(t[:, None] - t) / self.range)
        covariance = self.serial_sigma**2 * correlation + self.sigma**2 * np.eye(len(t))
        return np.linalg.cholesky(covariance)

    def log_density(self, y, m, t, w):
        covariance = stats.Covariance.from_cholesky(self.root(t))
        return stats.multivariate_normal.logpdf(y - m, np.zeros(len(t)), covariance)

    def draw(self, rng, m, t, w):
        each = np.split(t, np.flatnonzero(np.diff(w["id"])) + 1)
        return m + np.concatenate([self.root(own) @ rng.normal(size=len(own)) for own in each])


class _Cohort:
    """Patients with their hidden effects, and the whole path of a time-varying covariate."""

    def __init__(self, truth, patients, rng):
        self.truth, n = truth, len(patients)
        self.w = {name: column.to_numpy() for name, column in patients.items()}
        self.entry = self.w.get("entry", np.zeros(n))
        means, covariances = zip(*map(truth.effects, patients.to_dict("records")), strict=True)
        z = rng.normal(size=np.shape(means))
        if truth.df:
            z *= np.sqrt((truth.df - 2) / rng.chisquare(truth.df, (n, 1)))
        self.b = (means + np.einsum("nij,nj->ni", np.linalg.cholesky(covariances), z)).T
        gaps = rng.exponential(3, (n, 3 if truth.time_varying else 0))
        self.changes = self.entry[:, None] + gaps.cumsum(axis=1)
        self.path = rng.integers(0, 5, (n, 4)) / 2

    def covariates(self, who, t):
        w = {name: values[who] for name, values in self.w.items()}
        if self.truth.time_varying:
            latest = (self.changes[who] <= t[..., None]).sum(axis=-1)
            w[self.truth.time_varying] = self.path[who, latest]
        return w

    def cells(self, lo, hi):
        """Starts and widths, short at first for the Weibull's pole, and split at every jump."""
        lo, hi = lo[:, None], hi[:, None]
        even = lo + (hi - lo) * np.linspace(0, 1, CELLS) ** 2
        breaks = np.tile(self.truth.breaks, (len(lo), 1))
        edges = np.sort(np.hstack([even, breaks, self.changes]).clip(lo, hi))
        return edges[:, :-1], np.diff(edges)

    def expected(self, log_rate, starts, widths):
        who, t = np.arange(len(starts))[:, None], starts + widths / 2
        log_rates = log_rate(t, self.covariates(who, t), self.b[:, who])
        return np.exp(np.minimum(log_rates, 200)) * widths

    def outcomes(self, rng, censored_at):
        """The first of the censoring time and a latent time for each cause."""
        starts, widths = self.cells(self.entry * self.truth.is_conditional, censored_at)
        times = [censored_at]
        for hazard in self.truth.hazards:
            expected, waits = (
                self.expected(hazard, starts, widths),
                rng.exponential(size=starts.shape),
            )
            fraction = waits / np.maximum(expected, waits)
            times.append(np.where(fraction < 1, starts + widths * fraction, np.inf).min(axis=1))
        return np.min(times, axis=0), np.argmin(times, axis=0)

    def occurrences(self, rng, intensity, end):
        starts, widths = self.cells(self.entry, np.maximum(end, self.entry))
        counts = rng.poisson(self.expected(intensity, starts, widths))
        cell = tuple(np.repeat(np.nonzero(counts), counts[counts > 0], axis=1))
        return cell[0], starts[cell] + widths[cell] * rng.random(len(cell[0]))


def _rows(cohort, rng, end, visit_gap):
    """Every row's id and time, its chance of holding each marker, and its recurrent events."""
    truth, everyone = cohort.truth, np.arange(len(end))
    informative = None in truth.recurrent

    def rows(who, t, chance, **columns):
        who, t, chance = (x.ravel() for x in np.broadcast_arrays(who, t, chance))
        return pd.DataFrame({"id": who, "t": t, "chance": chance, **columns})

    parts = [rows(everyone, cohort.entry, 0.8)]
    # With informative visits, measuring at a change would add a visit that the model never drew.
    parts.append(rows(everyone[:, None], cohort.changes, 0.0 if informative else 0.5))
    if not informative:
        gaps = rng.gamma(2, visit_gap / 2, (len(end), int(30 / visit_gap)))
        attendance = rng.choice([0.85, 0.05], (len(end), 1), p=[0.85, 0.15])
        parts.append(rows(everyone[:, None], cohort.entry[:, None] + gaps.cumsum(1), attendance))
    for column, intensity in truth.recurrent.items():
        who, t = cohort.occurrences(rng, intensity, end)
        parts.append(rows(who, t, 0.0, **{column: 1}) if column else rows(who, t, 1.0))
    table = pd.concat(parts).fillna(0)
    return table[table.t < end[table.id]].sort_values(["id", "t"], ignore_index=True)


def _measure(cohort, rng, rows):
    """The visits table: some of its rows hold no marker, and some patients have no row."""
    truth, who, t = cohort.truth, rows.id.to_numpy(), rows.t.to_numpy()
    w, visits = cohort.covariates(who, t), rows.drop(columns="chance")
    for name, marker in truth.markers.items():
        y = marker.family.draw(rng, marker.mean(t, w, cohort.b[:, who]), t, w)
        visits[name] = np.where(rng.random(len(t)) < rows.chance, y, np.nan)
    needed = visits[list(truth.markers)].notna().any(axis=1) | (rng.random(len(t)) < 0.1)
    for column in filter(None, truth.recurrent):
        visits[column] = visits[column].astype(int)
        needed |= visits[column] == 1
    if truth.time_varying:
        at_change = (cohort.changes[who] == t[:, None]).any(axis=1) | (t == cohort.entry[who])
        visits[truth.time_varying] = np.where(at_change, w[truth.time_varying], np.nan)
        needed |= at_change
    return visits[needed]


def simulate(truth, patients, rng, visit_gap=1.0):
    """Visits, and the patients with `time` and `status`, less any whose event preceded entry.

    `patients` has ids from 0, covariates and perhaps `entry`. Censoring is 4 to 14 after entry.
    """
    cohort = _Cohort(truth, patients, rng)
    time, status = cohort.outcomes(rng, cohort.entry + rng.uniform(4, 14, len(patients)))
    visits = _measure(cohort, rng, _rows(cohort, rng, time, visit_gap))
    return visits, patients.assign(time=time, status=status)[time > cohort.entry]
