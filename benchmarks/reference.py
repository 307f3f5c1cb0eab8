"""Risks, likelihoods and posterior moments of any joint model, by brute force.

A `Truth` states the model as Python functions of `(t, w, b)`: times, covariates by name, and random
effects by position, all of which broadcast together. Nothing here comes from the library. No effect
is integrated in closed form and there is no Gauss-Hermite rule: points with equal spacing, or Sobol
points beyond three effects, are made denser until the answer settles.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.polynomial import legendre
from scipy import linalg, optimize, special, stats

TIME_NODES = 16  # in each stretch of time over which the hazards are smooth
CHUNK = 2048  # points at once, which bounds the memory


@dataclass(frozen=True)
class Marker:
    mean: Callable  # (t, w, b) -> the linear predictor
    family: object  # with `log_density` and `draw`: see reference_simulation


@dataclass(frozen=True)
class Truth:
    markers: dict[str, Marker]  # by column
    hazards: list[Callable]  # (t, w, b) -> log hazard, for status 1, 2, ...
    effects: Callable  # w -> mean and covariance
    df: float | None = None  # of Student-t effects
    # Log intensities by their 0/1 column, or under None for the visits themselves.
    recurrent: dict[str | None, Callable] = field(default_factory=dict)
    breaks: tuple[float, ...] = ()  # where a hazard has a jump or a kink
    time_varying: str | None = None
    is_conditional: bool = False  # whether the hazards run from each patient's entry

    def prior(self, w):
        mean, covariance = map(np.asarray, self.effects(w))
        if self.df is None:
            return stats.multivariate_normal(mean, covariance)
        return stats.multivariate_t(mean, covariance * (self.df - 2) / self.df, df=self.df)


@cache
def _legendre(n):
    """Nodes and weights on [0, 1], and the matrix that integrates from 0 to each node."""
    x, weights = legendre.leggauss(n)
    areas = legendre.legvander(x, n) @ legendre.legint(np.eye(n), lbnd=-1)
    return (x + 1) / 2, weights / 2, areas @ np.linalg.inv(legendre.legvander(x, n - 1)) / 2


def _stretches(edges):
    """Times, and dt / dx, between edges: in t^(1/4), which tames the Weibull's pole at zero."""
    x = _legendre(TIME_NODES)[0]
    for lo, hi in pairwise(np.asarray(edges) ** 0.25):
        root = lo + (hi - lo) * x
        yield root**4, 4 * root**3 * (hi - lo)


class Record:
    """What is known of one patient at `end`. Methods take `b` with a row for each point."""

    def __init__(self, truth, rows, patient, end, status=0):
        self.truth, self.patient, self.end, self.status = truth, patient, end, status
        self.entry, self.prior = patient.get("entry", 0.0), truth.prior(patient)
        rows = rows[rows.t <= end].sort_values("t")
        t = rows.t.to_numpy(float)

        def known(column):
            values = rows[column].to_numpy(float)
            return t[~np.isnan(values)], values[~np.isnan(values)]

        def occurrences(column):
            if column:
                return t[rows[column] == 1]
            return np.unique(t[rows[list(truth.markers)].notna().any(axis=1)])

        self.measured = {name: known(name) for name in truth.markers}
        self.occurred = {column: occurrences(column) for column in truth.recurrent}
        self.changes, self.path = known(truth.time_varying) if truth.time_varying else ((), ())

    def covariates(self, t, side="left"):
        """An event does not see a change at its own time; a measurement (side "right") does."""
        if not len(self.path):
            return self.patient
        latest = np.maximum(np.searchsorted(self.changes, t, side) - 1, 0)
        return self.patient | {self.truth.time_varying: self.path[latest]}

    def at(self, function, t, b, side="left"):
        values = function(t, self.covariates(t, side), b.T[:, :, None])
        return np.broadcast_to(values, (len(b), len(t)))

    def rate(self, log_rate, t, b):
        return np.exp(np.minimum(self.at(log_rate, t, b), 200))

    def edges(self, lo, hi, *more):
        return np.unique(np.clip([lo, hi, *more, *self.truth.breaks, *self.changes], lo, hi))

    def cumulative(self, log_rate, lo, hi, b):
        weights, stretches = _legendre(TIME_NODES)[1], _stretches(self.edges(lo, hi))
        return sum(self.rate(log_rate, t, b) @ (weights * dt) for t, dt in stretches)

    def log_seen(self, b):
        """The prior, the measurements and the rates at events: an upper bound on `log_joint`."""
        total = np.atleast_1d(self.prior.logpdf(b))
        for name, marker in self.truth.markers.items():
            t, y = self.measured[name]
            if len(t):
                m = self.at(marker.mean, t, b, "right")
                total = total + marker.family.log_density(y, m, t, self.patient)
        for column, t in self.occurred.items():
            total = total + self.at(self.truth.recurrent[column], t[t > self.entry], b).sum(axis=1)
        if self.status:
            hazard = self.truth.hazards[self.status - 1]
            total = total + self.at(hazard, np.array([self.end]), b)[:, 0]
        return total

    def log_joint(self, b):
        start_time = self.entry if self.truth.is_conditional else 0
        deaths = (self.cumulative(f, start_time, self.end, b) for f in self.truth.hazards)
        others = (
            self.cumulative(f, self.entry, self.end, b) for f in self.truth.recurrent.values()
        )
        return self.log_seen(b) - sum(deaths) - sum(others)

    def incidence(self, b, horizons):
        """Each cause's cumulative incidence given b, with shape (points, causes, horizons)."""
        _, weights, running = _legendre(TIME_NODES)
        ends = self.end + np.asarray(horizons, float)
        edges = self.edges(self.end, ends.max(), *ends, *np.arange(self.end, ends.max(), 2.0))
        alive, totals = np.ones(len(b)), [np.zeros((len(self.truth.hazards), len(b)))]
        for t, dt in _stretches(edges):
            rates = np.stack([self.rate(f, t, b) * dt for f in self.truth.hazards]) + 1e-300
            overall, shares = rates.sum(axis=0), 1.0
            if len(rates) > 1:
                # Causes share out the exact loss of survival, so that a huge hazard does no harm.
                so_far = overall @ running.T
                shares = (rates * np.exp(so_far.min(axis=1, keepdims=True) - so_far)) @ weights
                shares = shares / shares.sum(axis=0)
            lost = -alive * np.expm1(-overall @ weights)
            alive = alive - lost
            totals.append(totals[-1] + shares * lost)
        return np.stack(totals)[np.searchsorted(edges, ends)].T


def _in_chunks(function, b):
    return np.concatenate([function(b[i : i + CHUNK]) for i in range(0, len(b), CHUNK)])


def _frame(record):
    """A centre and axes to lay points around. They affect the cost, and not the limit."""
    mean, covariance = record.truth.effects(record.patient)
    root, step, eye = np.linalg.cholesky(covariance), 1e-3, np.eye(len(mean))
    corners = np.array([i * eye[:, None] + j * eye for i in (1, -1) for j in (1, -1)])

    @cache
    def local(*z):
        b = mean + (z + step * corners.reshape(-1, len(z))) @ root.T
        up, across, back, down = -record.log_joint(b).reshape(4, len(z), len(z))
        hessian = (up - across - back + down) / (2 * step) ** 2
        return across[0, 0], np.diag(up - down) / (4 * step), hessian

    value, jac, hess = (lambda z, i=i: local(*z)[i] for i in range(3))
    z = optimize.minimize(value, 0 * eye[0], jac=jac, hess=hess, method="trust-exact", tol=1e-4).x
    curvatures, axes = np.linalg.eigh(hess(z))
    return mean + root @ z, root @ axes / np.sqrt(np.maximum(curvatures, 0.25))


def _grids(dimension, heavy_tails):
    """Points and log volumes of ever finer lattices, whose radius is stretched to reach far."""
    core, reach = (2.0, 14.0) if heavy_tails else (3.0, 9.5)
    for step in 0.7 / 1.35 ** np.arange({1: 16, 2: 13, 3: 7}[dimension]):
        axis = step * (np.arange(-(reach // step), reach // step) + 0.5)
        u = np.stack(np.meshgrid(*[axis] * dimension), axis=-1).reshape(-1, dimension)
        u = u[np.linalg.norm(u, axis=1) < reach]
        r = np.linalg.norm(u, axis=1) / core
        stretch = np.sinh(r) / r
        yield (
            u * stretch[:, None],
            np.log(step**dimension * np.cosh(r) * stretch**dimension / stretch),
        )


def _sobol_points(record, centre, axes):
    """Points and log volumes of ever larger samples from a normal proposal.

    Sobol points are most even in their first coordinates. So those go, widened, to the directions
    that move a hazard or in which the posterior is not normal.
    """

    def features(z):
        b, t = centre + z @ axes.T, record.end + np.array([0.1, 1, 5])
        hazards = [record.at(f, t, b) for f in record.truth.hazards]
        return np.column_stack([record.log_joint(b) + (z**2).sum(axis=1) / 2, *hazards]).ravel()

    probes, eye = np.random.default_rng(0).normal(size=(32, len(centre))), np.eye(len(centre))
    changes = np.array([features(probes + e / 2) - features(probes - e / 2) for e in eye])
    directions, sizes, _ = linalg.svd(changes, full_matrices=False)
    widths = np.where(sizes > 1e-3, 1.6, 1.0)
    for power in range(13, 22):
        sampler = stats.qmc.Sobol(len(centre), bits=52, rng=power)
        z = special.ndtri(sampler.random_base2(power))
        log_proposal = (-(z**2) / 2 - np.log(widths * np.sqrt(2 * np.pi))).sum(axis=1)
        yield (z * widths) @ directions.T, -log_proposal - np.log(len(z))


def _settled(record, summary, tolerance):
    """`summary(b, weights, log evidence)` of the posterior, once more points stop changing it."""
    centre, axes = _frame(record)
    if len(centre) <= 3:
        rules, agreements = _grids(len(centre), record.truth.df is not None), 1
    else:  # Two random errors can agree by chance.
        rules, agreements, tolerance = _sobol_points(record, centre, axes), 2, 20 * tolerance
    negligible, results = record.log_joint(centre[None])[0] - 36, []
    for z, log_volume in rules:
        b = centre + z @ axes.T
        if len(centre) == 3:  # Only here does skipping points save more than it costs.
            keep = _in_chunks(record.log_seen, b) + log_volume > negligible
            b, log_volume = b[keep], log_volume[keep]
        log_mass = _in_chunks(record.log_joint, b) + log_volume + np.linalg.slogdet(axes)[1]
        log_evidence = special.logsumexp(log_mass)
        keep = ~(log_mass < log_evidence - 30)
        results.append(summary(b[keep], np.exp(log_mass[keep] - log_evidence), log_evidence))
        recent = results[-1 - agreements :]
        if len(recent) > agreements and np.ptp(recent, axis=0).max() < tolerance:
            return results[-1]
    raise RuntimeError(f"Brute force did not settle for patient {record.patient['id']}.")


def records(truth, visits, patients, landmark=None):
    """Whole records, or those up to a landmark at which each patient is taken to be event-free."""
    positions = visits.groupby("id").indices
    for patient in patients.to_dict("records"):
        rows = visits.iloc[positions.get(patient["id"], [])]
        outcome = (patient["time"], patient["status"]) if landmark is None else (landmark, 0)
        yield Record(truth, rows, patient, *outcome)


def risk(truth, visits, patients, landmark, horizons, tolerance=1e-6):
    """Cumulative incidences, with shape (patients, causes, horizons).

    The outcome columns are not read. The tolerance is 20 times wider beyond three effects.
    """

    def one(record):
        def summary(b, weights, _):
            return np.tensordot(weights, _in_chunks(lambda b: record.incidence(b, horizons), b), 1)

        return _settled(record, summary, tolerance)

    return np.array([one(record) for record in records(truth, visits, patients, landmark)])


def log_likelihood(truth, visits, patients, tolerance=1e-6):
    """Each patient's marginal log-likelihood, with all constants, given no event by entry."""
    unobserved = replace(truth, markers={}, recurrent={})

    def log_evidence(record):
        return _settled(record, lambda b, weights, log_evidence: log_evidence, tolerance)

    def one(record):
        if truth.is_conditional or not record.entry:
            return log_evidence(record)
        rows = visits[visits.id == record.patient["id"]]
        to_entry = Record(unobserved, rows, record.patient, record.entry)
        return log_evidence(record) - log_evidence(to_entry)

    return np.array([one(record) for record in records(truth, visits, patients)])


def effects(truth, visits, patients, landmark=None, tolerance=1e-5):
    """Posterior means (patients, effects) and covariances (patients, effects, effects)."""

    def moments(b, weights, _):
        mean = weights @ b
        return np.vstack([mean, (b - mean).T * weights @ (b - mean)])

    everyone = records(truth, visits, patients, landmark)
    both = np.array([_settled(record, moments, tolerance) for record in everyone])
    return both[:, 0], both[:, 1:]
