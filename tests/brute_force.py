"""Risks and likelihoods by a dense grid over b, sharing no code or method with the library."""

from itertools import pairwise

import numpy as np
from numpy.polynomial import Polynomial
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal, norm


def weibull(intercept, shape):
    return lambda t: shape * t ** (shape - 1) * np.exp(intercept)


def _grid(covariance, records, size):
    """Points that cover what the markers leave of b, standard coordinates, and a cell's volume."""
    precision = np.linalg.inv(covariance) + sum(Z.T @ Z / sigma**2 for Z, _, sigma in records)
    centre = np.linalg.solve(precision, sum(Z.T @ r / sigma**2 for Z, r, sigma in records))
    axes = np.meshgrid(*[np.linspace(-7, 7, size)] * len(centre))
    z = np.stack(axes, -1).reshape(-1, len(centre))
    z, root = z[(z**2).sum(1) < 49], np.linalg.cholesky(np.linalg.inv(precision))
    return centre + z @ root.T, z, np.linalg.det(root * 14 / (size - 1))


def _cumulative(b, hazard, loading, lower, upper, knots):
    total = np.zeros(len(b))
    x, w = np.polynomial.legendre.leggauss(30)
    edges = np.unique([lower, upper, *(k for k in knots if lower < k < upper)])
    for start, end in pairwise(edges**0.2):
        root = start + (end - start) * (x + 1) / 2
        t, dt = root**5, 5 * root**4 * (end - start) * w / 2
        total += np.exp(b @ loading(t).T) @ (hazard(t) * dt)
    return total


def true_risk(covariance, records, hazard, loading, landmark, horizons, knots=(), grid=61):
    """`records` lists (Z, residuals at b = 0, sigma); h(t | b) is `hazard(t) exp(loading(t) b)`."""
    b, z, _ = _grid(covariance, records, grid)
    return averaged(b, -(z**2).sum(1) / 2, hazard, loading, landmark, horizons, knots)


def averaged(b, log_weights, hazard, loading, landmark, horizons, knots=()):
    log_weights = log_weights - _cumulative(b, hazard, loading, 0, landmark, knots)
    weights = np.exp(log_weights - log_weights.max())
    later = [_cumulative(b, hazard, loading, landmark, landmark + u, knots) for u in horizons]
    return -np.expm1(-np.array(later)) @ weights / weights.sum()


def whole_record(effects, records, hazard, loading, time, had_event, knots=(), grid=61):
    """The log-likelihood of a record with its outcome, and the posterior moments of b."""
    if "states" in effects:
        b, log_joint = np.array(effects["states"]), np.log(effects["masses"])
    else:
        b, _, volume = _grid(effects["covariance"], records, grid)
        log_joint = multivariate_normal(cov=effects["covariance"]).logpdf(b) + np.log(volume)
    for Z, r, sigma in records:
        log_joint = log_joint + norm.logpdf(r - b @ Z.T, scale=sigma).sum(1)
    log_joint -= _cumulative(b, hazard, loading, 0, time, knots)
    if had_event:
        log_joint += np.log(hazard(np.array([time]))) + b @ loading(np.array([time]))[0]
    weights = softmax(log_joint)
    return logsumexp(log_joint), weights @ b, np.cov(b.T, aweights=weights, ddof=0)


def whole_records(parameters, visits, patients, baseline=None, z=None, **grid):
    """`whole_record` of each patient, under the benchmark cohorts' model or a variant of it."""
    marker, event = parameters["markers"]["y"], parameters["events"]["death"]
    beta, gamma = marker["coefficients"], event["coefficients"]
    baseline, z = baseline or weibull(**event["baseline"]), z or powers(0, 1)
    alpha, results = gamma["value(y)"], []
    for p in patients.itertuples():
        own = visits[visits.id == p.id]
        t, scale = own.t.to_numpy(), np.exp(gamma["trt"] * p.trt + gamma["age"] * p.age)
        mean = Polynomial([beta["Intercept"], beta["t"] + beta["t:trt"] * p.trt])
        results.append(
            whole_record(
                parameters["random_effects"],
                [(z(t), own.y.to_numpy() - mean(t), marker["sigma"])],
                lambda t, m=mean, c=scale: c * baseline(t) * np.exp(alpha * m(t)),
                lambda t: alpha * z(t),
                p.time,
                p.status,
                **grid,
            )
        )
    return [np.array(part) for part in zip(*results, strict=True)]


def one_marker(
    visits, patients, mean, z, sigma, covariance, alpha, baseline, landmark, horizons, **grid
):
    """`mean(t, patient)` and `baseline(t, patient)` hold the fixed effects."""
    landmarks, rows = np.broadcast_to(landmark, len(patients)), []
    for patient, start in zip(patients.itertuples(), landmarks, strict=True):
        own = visits[(visits.id == patient.id) & (visits.t <= start)]
        t, y = own.t.to_numpy(), own.y.to_numpy()
        rows.append(
            true_risk(
                covariance,
                [(z(t), y - mean(t, patient), sigma)],
                lambda t, p=patient: baseline(t, p) * np.exp(alpha * mean(t, p)),
                lambda t: alpha * z(t),
                start,
                horizons,
                **grid,
            )
        )
    return np.array(rows)


def powers(*exponents):
    return lambda t: t[:, None] ** np.array(exponents)
