"""Simulation-based calibration of sampling.

Each cohort's parameters are drawn from the prior by NumPy, and its patients by a simulator that
shares no code with the library. If sampling is right, the true values rank uniformly among the
draws, and 95% intervals hold the true parameters' risk 95% of the time. It fails if not.
"""

import numpy as np
import numpyro.distributions as dist
from scipy import stats

from benchmarks import cohorts
from benchmarks.harness.markdown import paragraph, table
from benchmarks.sampling import sampled
from benchmarks.workloads import CALL, STANDARD

N_COHORTS, N_PATIENTS, N_SCORED, N_BINS, THINNING = 200, 60, 10, 10, 2
# Means and standard deviations: on the log scale for the last two.
MARKER = {"Intercept": (0.5, 0.3), "t": (0.15, 0.05), "t:trt": (0.0, 0.05)}
HAZARD = {"trt": (0.0, 0.3), "age": (0.03, 0.01), "value(y)": (0.8, 0.3)}
INTERCEPT, SIGMA, SHAPE = (-5.0, 0.5), (-0.9, 0.3), (0.1, 0.15)
DF, SCALE = 10.0, np.diag([0.08, 0.003])


def priors():
    def normals(given):
        return {name: dist.Normal(*x) for name, x in given.items()}

    baseline = {"intercept": dist.Normal(*INTERCEPT), "shape": dist.LogNormal(*SHAPE)}
    return {
        "markers": {"y": {"coefficients": normals(MARKER), "sigma": dist.LogNormal(*SIGMA)}},
        "random_effects": {"covariance": dist.Wishart(DF, SCALE)},
        "events": {"death": {"coefficients": normals(HAZARD), "baseline": baseline}},
    }


def scenario(rng):
    beta, (*gamma, alpha) = ([rng.normal(*x) for x in own.values()] for own in (MARKER, HAZARD))
    covariance = stats.wishart(DF, SCALE).rvs(random_state=rng)
    baseline = rng.normal(*INTERCEPT), rng.lognormal(*SHAPE)
    return cohorts.Scenario(beta, rng.lognormal(*SIGMA), covariance, *baseline, gamma, alpha)


def one_cohort(seed, options):
    """The ranks as shares, the share of risks that were covered, and the divergences."""
    s, rng = scenario(np.random.default_rng([1, seed])), np.random.default_rng([2, seed])
    tables = cohorts.simulate(s, N_PATIENTS, seed)
    posterior = sampled(cohorts.model(), tables, seed=seed, **options)[1]
    truth = cohorts.in_order(s)
    draws = posterior.draws[::THINNING]
    shares = ((draws < truth).sum() + rng.random(len(truth))) / (len(draws) + 1)
    # These patients come from other parameters, and so say nothing about this cohort's.
    new = cohorts.at_risk(STANDARD, N_SCORED, seed=seed)
    found = posterior.predict(*new, uncertainty=True, **CALL)
    covered = cohorts.predictor(s).predict(*new, **CALL).risk.between(found.lower, found.upper)
    return shares, covered.mean(), posterior.divergences


def run(settings):
    if settings.leaves_out("all of this, since compiling a second sampler would take too long"):
        return
    options = {"chains": 2, "draws": 200, "warmup": 100, "priors": priors()}
    found = (one_cohort(seed, options) for seed in range(N_COHORTS))
    shares, covered, divergences = zip(*found, strict=True)
    counts = [np.histogram(x, N_BINS, (0, 1))[0] for x in np.transpose(shares)]
    p_values = stats.chisquare(counts, axis=1).pvalue
    table(
        f"The true values' ranks, in {N_COHORTS} cohorts of {N_PATIENTS} patients.",
        (
            {"Parameter": f"`{name}`", "Ranks, by tenth": own.tolist(), "p": f"{p:.3f}"}
            for name, own, p in zip(shares[0].index, counts, p_values, strict=True)
        ),
    )
    coverage, noise = np.mean(covered), stats.sem(covered)
    paragraph(
        f"""The smallest p-value is {p_values.min():.2f}, and {sum(divergences)} draws diverged. The
        95% intervals cover {coverage:.1%} of the risks, with a standard error of {noise:.1%}."""
    )
    assert p_values.min() >= 0.01 / len(p_values), "The ranks are not uniform."
    assert abs(coverage - 0.95) <= 3 * noise, "The intervals do not cover 95%."
