"""Simulated benchmark cohorts, and their true risks by brute force.

One Gaussian marker with a random intercept and slope, and a Weibull hazard:

    y      = beta[0] + beta[1] t + beta[2] t trt + b0 + b1 t + N(0, sigma^2),  b ~ N(0, D)
    hazard = shape t^(shape - 1) exp(intercept + gamma[0] trt + gamma[1] age + alpha m(t))

The simulation and the true risks share no method with the library: they use a dense grid over b,
with no mode and no Gauss-Hermite rule.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

import jaxjm as jm

MARKER, HAZARD = "y ~ t + t:trt", "trt + age + value(y)"


@dataclass(frozen=True)
class Scenario:
    beta: tuple[float, float, float] = (0.5, 0.18, -0.02)
    sigma: float = 0.35
    D: tuple[tuple[float, float], tuple[float, float]] = ((1.0, 0.07), (0.07, 0.032))
    intercept: float = -7.5
    shape: float = 1.1
    gamma: tuple[float, float] = (-0.1, 0.06)
    alpha: float = 1.25
    visit_gap: float = 1.0  # mean time between visits
    first_visit_at_zero: bool = True


SCENARIOS = {
    "standard": Scenario(),
    # Mostly 0 to 2 noisy visits, a strong link and a falling hazard: wide, skewed posteriors.
    "sparse": replace(
        Scenario(),
        sigma=1.0,
        D=((1.0, 0.05), (0.05, 0.09)),
        intercept=-8.0,
        shape=0.7,
        alpha=2.0,
        visit_gap=4.0,
        first_visit_at_zero=False,
    ),
}


def _time_rule(lo: float, hi: float, n: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre on [lo, hi] in t^(1/4), which tames the Weibull's pole at zero."""
    x, w = np.polynomial.legendre.leggauss(n)
    width = hi**0.25 - lo**0.25
    root = lo**0.25 + width * (x + 1) / 2
    return root**4, 2 * root**3 * width * w


def simulate(s: Scenario, n: int, seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Visits (id, t, y) and patients (id, trt, age, time, status)."""
    rng = np.random.default_rng(seed)
    trt, age = rng.integers(0, 2, n), rng.normal(50, 10, n).round(1)
    b = rng.multivariate_normal([0, 0], s.D, n)
    level, slope = s.beta[0] + b[:, 0], s.beta[1] + s.beta[2] * trt + b[:, 1]
    scale = np.exp(s.intercept + s.gamma[0] * trt + s.gamma[1] * age + s.alpha * level)
    nodes, weights = _time_rule(0, 1, 24)

    def cumulative_hazard(t: np.ndarray) -> np.ndarray:
        terms = (
            w * s.shape * x ** (s.shape - 1) * np.exp(s.alpha * slope * t * x)
            for x, w in zip(nodes, weights, strict=True)
        )
        return scale * t**s.shape * sum(terms)

    threshold, censored_at = rng.exponential(size=n), rng.uniform(4, 14, n)
    status = cumulative_hazard(censored_at) > threshold
    lo, time = np.zeros(n), censored_at
    for _ in range(32):
        mid = (lo + time) / 2
        past = cumulative_hazard(mid) > threshold
        lo, time = np.where(past, lo, mid), np.where(past, mid, time)
    time = np.where(status, time, censored_at)

    gaps = rng.gamma(4, s.visit_gap / 4, (n, 24))
    gaps[:, 0] *= not s.first_visit_at_zero
    times = gaps.cumsum(axis=1)
    who, which = np.nonzero(times < time[:, None])
    t = times[who, which]
    y = level[who] + slope[who] * t + rng.normal(0, s.sigma, t.size)
    patients = {"id": np.arange(n), "trt": trt, "age": age, "time": time, "status": status * 1}
    return pd.DataFrame({"id": who, "t": t, "y": y}), pd.DataFrame(patients)


def true_risk(
    s: Scenario,
    t: np.ndarray,
    y: np.ndarray,
    trt: int,
    age: float,
    landmark: float,
    horizons: list[float],
    grid: int = 201,
) -> np.ndarray:
    """One patient's P(landmark < T <= landmark + horizon | T > landmark, visits so far).

    Long horizons with a wide slope distribution need a larger grid: see `settled_risk`.
    """
    t, y = t[t <= landmark], y[t <= landmark]
    mean_slope = s.beta[1] + s.beta[2] * trt
    Z = np.column_stack([np.ones_like(t), t])
    C = np.linalg.inv(np.linalg.inv(s.D) + Z.T @ Z / s.sigma**2)
    centre = C @ Z.T @ (y - s.beta[0] - mean_slope * t) / s.sigma**2
    axis = np.linspace(-12, 12, grid)
    z = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    b = centre + z @ np.linalg.cholesky(C).T
    log_scale = s.intercept + s.gamma[0] * trt + s.gamma[1] * age + s.alpha * (s.beta[0] + b[:, 0])

    def cumulative_hazard(lo: float, hi: float) -> np.ndarray:
        if hi == lo:
            return np.zeros(len(b))
        v, w = _time_rule(lo, hi, 40)
        growth = np.exp(s.alpha * np.outer(mean_slope + b[:, 1], v))
        return np.exp(log_scale) * (growth @ (w * s.shape * v ** (s.shape - 1)))

    log_weight = -0.5 * (z**2).sum(axis=1) - cumulative_hazard(0, landmark)
    weight = np.exp(log_weight - log_weight.max())
    risks = [-np.expm1(-cumulative_hazard(landmark, landmark + u)) @ weight for u in horizons]
    return np.array(risks) / weight.sum()


def settled_risk(s, visits, patient, landmark, horizons):
    """`true_risk` for a row of the patients table, on grids that grow until it moves under 1e-6."""
    own = visits[visits.id == patient.id]
    record = own.t.to_numpy(), own.y.to_numpy(), patient.trt, patient.age, landmark, horizons
    previous = np.inf
    for grid in (101, 201, 301, 451, 701, 1051, 1601, 2401):
        with np.errstate(over="ignore"):
            risk = true_risk(s, *record, grid)
        if np.abs(risk - previous).max() < 1e-6:
            return risk
        previous = risk
    raise RuntimeError(f"Brute force did not settle for patient {patient.id} of {s}.")


def at_risk(s, n, landmark=5.0, seed=0):
    """Exactly `n` patients who are followed past the landmark, with all their visits."""
    visits, patients = simulate(s, 2 * n + 100, seed)
    patients = patients[patients.time > landmark].head(n).reset_index(drop=True)
    assert len(patients) == n
    return visits[visits.id.isin(patients.id)].reset_index(drop=True), patients


def random_case(seed):
    """A scenario, a landmark and horizons, from mild to far beyond what real studies show."""
    rng = np.random.default_rng(seed)
    level, slope = rng.uniform(0.3, 1.6), np.exp(rng.uniform(np.log(0.02), np.log(0.5)))
    covariance, shape = rng.uniform(-0.8, 0.8) * level * slope, rng.uniform(0.4, 2.5)
    scenario = Scenario(
        beta=tuple(rng.normal(0, [0.5, 0.15, 0.05])),
        sigma=np.exp(rng.uniform(np.log(0.1), np.log(2))),
        D=((level**2, covariance), (covariance, slope**2)),
        intercept=rng.uniform(-7, -2.5) - shape * np.log(5),
        shape=shape,
        alpha=rng.choice([-1, 1]) * rng.uniform(0.1, 3),
        visit_gap=rng.choice([0.5, 1, 4, 20]),
        first_visit_at_zero=bool(rng.integers(2)),
    )
    landmark = (0.0, 1e-6, 0.01, 0.5, 2.0, 5.0, 10.0)[seed % 7]
    horizons = ([1, 3, 5], [0.5, 2, 10], [5, 10, 30], [0.1, 0.2, 1], [8])[seed % 5]
    return scenario, landmark, horizons


def parameters(s):
    marker = dict(zip(("Intercept", "t", "t:trt"), s.beta, strict=True))
    event = {"trt": s.gamma[0], "age": s.gamma[1], "value(y)": s.alpha}
    baseline = {"intercept": s.intercept, "shape": s.shape}
    return {
        "markers": {"y": {"coefficients": marker, "sigma": s.sigma}},
        "random_effects": {"covariance": s.D},
        "events": {"death": {"coefficients": event, "baseline": baseline}},
    }


def in_order(s):
    """The same values, as the rows of a summary have them."""
    variances = s.sigma, s.D[0][0], s.D[1][0], s.D[1][1]
    return [*s.beta, *variances, *s.gamma, s.alpha, s.intercept, s.shape]


def model(baseline=None, marker=MARKER, random="1 + t", event=HAZARD, **options):
    """The scenarios' jaxjm model, or a variant of it."""
    return jm.JointModel(
        markers={"y": jm.Marker(marker, random=random)},
        events={"death": jm.Event(event, baseline=baseline or jm.Weibull())},
        **{"time": "t", "event_time": "time", "status": "status", **options},
    )


def predictor(s):
    return model().with_parameters(parameters(s))
