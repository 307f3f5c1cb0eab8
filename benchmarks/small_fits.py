"""Whether fits to small cohorts report their true log-likelihood.

The reference shares no method with the library: the cumulative hazard is in closed form, and the
random effects are summed on a uniform grid that is refined until the sum converges. The study fails
if a reported log-likelihood is more than 0.05 from the reference at the fit's estimates.
"""

import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import hyp1f1, logsumexp

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.harness.markdown import sideways, table

SCENARIOS = {
    "few_events": replace(cohorts.SCENARIOS["standard"], intercept=-11.3),
    "sparse": cohorts.SCENARIOS["sparse"],
}
PATIENT_COUNT, MAX_ERROR = 100, 0.05
GRID_RADIUS, GRID_TOLERANCE = 10, 1e-5  # in standard deviations; in one patient's log-likelihood
GRID_SIZES = (61, 121, 241, 481, 961, 1921, 3841)


def compute_reference_log_likelihood(parameters, visits, patients):
    """Return the log-likelihood of `cohorts.model()` at `parameters`."""
    return sum(
        integrate_patient(parameters, visits[visits.id == patient.id], patient)
        for patient in patients.itertuples()
    )


def integrate_patient(parameters, visits, patient):
    marker, event = parameters["markers"]["y"], parameters["events"]["death"]
    beta, gamma, shape = marker["coefficients"], event["coefficients"], event["baseline"]["shape"]
    log_scale = event["baseline"]["intercept"] + shape * np.log(patient.time)
    log_scale += gamma["trt"] * patient.trt + gamma["age"] * patient.age
    log_density, mean, factor = condition_on_visits(
        np.array([beta["t"] + beta["t:trt"] * patient.trt, beta["Intercept"]]),
        np.flip(parameters["random_effects"]["covariance"]),
        marker["sigma"],
        visits,
    )
    previous = np.inf
    for grid_size in GRID_SIZES:
        z, spacing = np.linspace(-GRID_RADIUS, GRID_RADIUS, grid_size, retstep=True)
        rise = gamma["value(y)"] * (mean[0] + factor[0, 0] * z[:, None]) * patient.time
        intercept = mean[1] + factor[1, 0] * z[:, None] + factor[1, 1] * z
        log_level = log_scale + gamma["value(y)"] * intercept
        log_hazard = log_level + rise + np.log(shape / patient.time)
        log_cumulative = log_level + compute_log_time_integral(shape, rise)
        terms = patient.status * log_hazard - np.exp(log_cumulative.clip(max=700))
        value = logsumexp(terms - (z[:, None] ** 2 + z**2) / 2) + np.log(spacing**2 / (2 * np.pi))
        if abs(value - previous) < GRID_TOLERANCE:
            return log_density + value
        previous = value
    raise RuntimeError(f"The reference did not converge for patient {patient.id}: {parameters}.")


def condition_on_visits(mean, covariance, sigma, visits):
    """Return the visits' log density, and the mean and Cholesky factor of (slope, intercept)."""
    design = np.column_stack([visits.t, np.ones(len(visits))])
    residuals, cross = visits.y.to_numpy() - design @ mean, design @ covariance
    marginal = cross @ design.T + sigma**2 * np.eye(len(visits))
    weights = np.linalg.solve(marginal, residuals)
    log_density = -(np.linalg.slogdet(2 * np.pi * marginal)[1] + residuals @ weights) / 2
    conditional = covariance - cross.T @ np.linalg.solve(marginal, cross)
    return log_density, mean + cross.T @ weights, np.linalg.cholesky(conditional)


def compute_log_time_integral(shape, rise):
    """Return the log of the integral of `shape u^(shape - 1) exp(rise u)` over u in [0, 1]."""
    # Kummer's transformation avoids overflow for a positive `rise`.
    numerator = np.where(rise > 0, 1, shape)
    return rise.clip(0) + np.log(hyp1f1(numerator, shape + 1, -np.abs(rise)).clip(1e-300))


def fit_cohort(name, seed):
    """Return the fit to one simulated cohort, and the error of its log-likelihood."""
    tables = cohorts.simulate(SCENARIOS[name], PATIENT_COUNT, seed)
    with warnings.catch_warnings(action="ignore", category=jm.FitWarning):
        fit = cohorts.model().fit(*tables, progress=False)
    return fit, fit.log_likelihood - compute_reference_log_likelihood(fit.parameters, *tables)


def measure_fit(name, seed):
    fit, error = fit_cohort(name, seed)
    return {
        "error": abs(error),
        "events": fit.estimation.sizes.events["death"],
        "converged": fit.converged,
        "kinds": [trouble.kind for trouble in fit.troubles],
    }


def summarize_fits(fits):
    kind_counts = Counter(kind for kinds in fits.kinds for kind in kinds).most_common()
    return {
        "Events": f"{fits.events.min():.0f} to {fits.events.max():.0f}",
        "Largest error of the log-likelihood": f"{fits.error.max():.4f}",
        "Fits that converged": fits.converged.sum(),
        "Troubles": ", ".join(f"`{kind}` {count}" for kind, count in kind_counts) or "none",
    }


def run(settings):
    cohort_count = settings.size(100, quick=2)
    results = {
        name: pd.DataFrame(measure_fit(name, seed) for seed in range(cohort_count))
        for name in settings.cases(SCENARIOS, quick=["few_events"])
    }
    table(
        f"""{cohort_count} cohorts of {PATIENT_COUNT} patients for each scenario. `few_events` is
        `standard` with a lower baseline hazard.""",
        sideways({f"`{name}`": summarize_fits(fits) for name, fits in results.items()}),
    )
    for fits in results.values():
        assert (fits.error <= MAX_ERROR).all(), fits.nlargest(5, "error")
