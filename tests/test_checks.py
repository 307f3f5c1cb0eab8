"""Each model check fires on its fault, and none does without one."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.catalogue import CASES
from jaxjm import kernels
from jaxjm.checking.tests import Test as ChiSquared
from jaxjm.checking.visits import Waits, _result, _strata
from tests.helpers import known_case, slow

STANDARD = cohorts.SCENARIOS["standard"]


@pytest.fixture(scope="module")
def cohort():
    return cohorts.simulate(STANDARD, 1500, seed=4)


def fired(checks):
    return set(checks.tests.check[checks.tests.fires])


def refitted(visits, patients, **options):
    return cohorts.model().fit(visits, patients).check(visits, patients, **options)


def test_all_is_quiet_without_a_fault(cohort):
    visits, patients = cohort
    patients = patients.assign(site=np.resize([*"abc"], len(patients)))
    checks = refitted(visits, patients, against="site")
    assert fired(checks) == set() and len(checks.outliers) == 0
    assert checks.tests.p_value.notna().all() and "none fired>" in repr(checks)
    assert not any(table.flag.any() for table in vars(checks).values())
    assert stats.kstest(checks.residuals.residual, "norm").pvalue > 0.01
    assert_allclose(checks.variogram.semivariance, 1, atol=0.06)
    assert abs(checks.events.martingale.sum()) < 0.5 * patients.status.sum() ** 0.5


def test_residuals_match_brute_force():
    case, known = CASES["standard"], known_case("standard")
    visits, patient = case.at_risk(1)
    checks, t = known.check(visits, patient), visits.t.to_numpy()
    (mean,), (covariance,) = case.true_effects(visits[:3], patient, t[3])
    line, beta = np.array([1, t[3]]), case.parameters["markers"]["y"]["coefficients"]
    expected = beta["Intercept"] + (beta["t"] + beta["t:trt"] * patient.trt[0]) * t[3] + line @ mean
    residual = (visits.y[3] - expected) / np.sqrt(line @ covariance @ line + 0.35**2)
    found = checks.residuals.loc[3, ["gap", "expected", "residual"]].astype(float)
    assert_allclose(found, [t[3] - t[2], expected, residual], atol=1e-3)
    gaps = np.diff(t, append=patient.time[0])
    each = [case.true_risk(visits, patient, s, [u]).item() for s, u in zip(t, gaps, strict=True)]
    assert checks.events.cox_snell[0] == pytest.approx(-np.log1p(-np.array(each)).sum(), abs=3e-4)


@pytest.mark.slow
def test_integrals_that_miss_their_tolerance_are_flagged():
    """Random effects this wide make the hazard a step function, which no rule resolves."""
    visits, patients = cohorts.simulate(STANDARD, 3, seed=1)
    wide = replace(STANDARD, alpha=20.0, sigma=5.0, D=((25.0, 0), (0, 25.0)), intercept=-20.0)
    predictor = cohorts.predictor(wide)
    checks = predictor.check(visits, patients)
    for table in checks.tests, checks.events, checks.variogram, checks.visit_intensity:
        assert set(table.flag) == {"tolerance_not_met"}
    assert set(checks.residuals.flag) == {"", "tolerance_not_met"}
    assert "NOT RELIABLE" in repr(checks)
    with pytest.warns(jm.FitWarning, match=r"random effects of 3 patient.*id 0, 1, 2"):
        predictor.random_effects(visits, patients)


def test_a_curved_trajectory(cohort):
    visits, patients = cohort
    curved = visits.assign(y=visits.y + 0.3 * np.sin(visits.t))
    assert "mean_by_time" in fired(refitted(curved, patients))


def test_noise_that_grows_with_time(cohort):
    visits, patients = cohort
    noise = np.random.default_rng(0).normal(0, 0.05 * visits.t)
    assert "variance_by_time" in fired(refitted(visits.assign(y=visits.y + noise), patients))


def test_values_that_are_high_at_early_returns(cohort):
    visits, patients = cohort
    raised = visits.assign(y=visits.y + 0.2 * visits.t.diff().between(0, 0.5))
    assert "mean_by_gap" in fired(refitted(raised, patients))


def test_serial_correlation():
    checks = refitted(*CASES["serial"].simulate(500))
    assert {"variogram", "variance_by_gap"} <= fired(checks)
    first = checks.variogram.iloc[0]
    assert first.semivariance < first.expected - 4 * first.standard_error


def test_wild_values_are_listed(standard, cohort):
    visits, patients = cohort
    rows = visits.groupby("id").tail(1).index[[10, 200, 900]]
    checks = standard.check(visits.assign(y=visits.y + 9 * visits.index.isin(rows)), patients)
    assert fired(checks) >= {"outliers"}
    assert sorted(checks.outliers.visit_time) == sorted(visits.t[rows])


@pytest.mark.parametrize("value", [100, 1e6])
def test_a_wild_value_spoils_no_other_check(standard, trial, value):
    visits, patients = trial
    row = visits.index[visits.id == visits.id.value_counts().idxmax()][1]
    found = standard.check(visits.assign(y=visits.y.mask(visits.index == row, value)), patients)
    expected = standard.check(visits.drop(row), patients)
    assert set(found.outliers.value) - set(expected.outliers.value) == {value}
    assert_allclose(found.residuals.residual.drop(row), expected.residuals.residual, atol=1e-9)
    assert_allclose(found.events.cox_snell, expected.events.cox_snell, atol=1e-9)
    assert found.tests.p_value.notna().all()


def test_a_wrong_overall_rate_blames_no_covariate(cohort):
    rare = np.random.default_rng(0).zipf(1.5, len(cohort[1])).clip(max=60).astype(str)
    patients = cohort[1].assign(site=np.char.add("site ", rare))
    low = cohorts.predictor(replace(STANDARD, intercept=-7.8))
    assert fired(low.check(cohort[0], patients, against="site")) == {"martingale", "cox_snell"}


def test_a_wrong_baseline(cohort):
    """Everyone who is left at year 6 has a chance of an early end."""
    visits, patients = cohort
    cut = np.where(np.random.default_rng(0).random(len(patients)) < 0.3, 6.0, np.inf)
    patients = patients.assign(
        time=np.minimum(patients.time, cut), status=patients.status | (cut < patients.time)
    )
    visits = visits[visits.t <= visits.id.map(patients.time)]
    assert "martingale_by_time" in fired(refitted(visits, patients))


def test_an_association_that_is_too_weak(cohort):
    weak = cohorts.predictor(replace(STANDARD, alpha=0.9, intercept=-6.8))
    assert "cox_snell" in fired(weak.check(*cohort))


def test_a_covariate_that_is_missed_or_bent(cohort):
    visits, patients = cohort
    bent = patients.assign(age=patients.age - 30 * (patients.age > 58), older=patients.age > 50)
    assert {"martingale_by(age)", "martingale_by(older)"} <= fired(
        refitted(visits, bent, against=["older"])
    )


def test_visits_that_follow_the_marker(standard):
    checks = refitted(*CASES["informative_visits"].simulate(300))
    assert "visit_intensity" in fired(checks) and checks.visit_intensity.lower[0] > 1
    on_schedule = standard.simulate(
        cohorts.simulate(STANDARD, 500)[1], follow_up=(2, 9), visit_times=[0, 0.5, 1, 2, 4, 8]
    )
    assert fired(standard.check(*on_schedule)) == set()


def test_counts_in_rare_groups_keep_the_level_of_their_test():
    rng, expected = np.random.default_rng(0), 60 * np.arange(1, 31) ** -1.5
    counts = rng.poisson(2 * expected, (2000, 30))
    found = [ChiSquared.of_counts("", "", x, expected, rescaled=True).p_value for x in counts]
    assert np.mean(np.array(found) < 0.01) == pytest.approx(0.01, abs=0.007)


def test_the_rate_ratio_recovers_a_known_one():
    rng, who = np.random.default_rng(0), np.repeat(np.arange(4000), 2)
    x = rng.normal(size=len(who))
    lengths = rng.exponential(np.exp(-1.2 * x))
    waits = Waits(who, 0 * x, lengths < 2, _strata(who, lengths.clip(max=2)))
    row = _result("y", waits, x)[0]
    assert row["lower"] < np.exp(1.2) < row["upper"] < 1.1 * row["lower"]


def test_a_cohort_with_nothing_to_test(standard):
    visits, patients = cohorts.simulate(replace(STANDARD, intercept=-30), 3)
    for own in (visits[:0], visits[:1]):
        checks = standard.check(own, patients)
        assert fired(checks) == set() and len(checks.residuals) == len(own)


@pytest.mark.parametrize(
    ("family", "expected", "extra"),
    [
        (kernels.BernoulliFamily(), stats.bernoulli(0.5744425), 1),
        (kernels.BinomialFamily(), stats.binom(7, 0.5744425), 7),
        (kernels.PoissonFamily(), stats.poisson(np.exp(0.3)), 1),
        (kernels.NegativeBinomialFamily(2.5), stats.nbinom(2.5, 2.5 / (2.5 + np.exp(0.3))), 1),
        (kernels.GammaFamily(3.0), stats.gamma(3, 0, np.exp(0.3) / 3), 1),
        (kernels.BetaFamily(10.0), stats.beta(5.744425, 4.255575), 1),
        (kernels.StudentTFamily(2.0, 4.0), stats.t(4, 0.3, 2), 1),
        (kernels.CensoredGaussianFamily(2.0), stats.norm(0.3, 2), 0),
        (
            kernels.OrdinalFamily(np.array([0.3, 0.3 + np.log(3)])),
            stats.rv_discrete(values=([0, 1, 2], [0.5, 0.25, 0.25])),
            1,
        ),
    ],
    ids=lambda x: type(x).__name__,
)
def test_each_familys_ranks_and_mean(family, expected, extra, x64):
    y = expected.ppf([0.01, 0.6, 0.999]).astype(float)
    m, extra = np.full(3, 0.3), np.full(3, float(extra))
    below, at = jax.jit(lambda own: own.rank(m, y, extra))(family)
    assert_allclose([below, at], [expected.cdf(y - 1e-9), expected.cdf(y)], atol=1e-6)
    assert_allclose(jax.jit(lambda own: own.mean(m, extra))(family), expected.mean(), atol=1e-6)


@pytest.mark.parametrize(
    "name",
    [*map(slow, ["combined_serial_groups", "combined_events", "censored_gaussian", "ordinal"])],
)
def test_other_true_models_pass(name):
    visits, patients = CASES[name].simulate(100, seed=1)
    checks, turned = (known_case(name).check(visits, own) for own in (patients, patients[::-1]))
    assert_allclose(checks.tests.p_value, turned.tests.p_value, atol=1e-6)
    # By design some test fires in one cohort of twenty, so this asks for more than that.
    failed = set(checks.tests.check[checks.tests.p_value < 1e-3])
    assert failed == ({"visit_intensity"} if name == "combined_events" else set())
    assert stats.kstest(checks.residuals.residual, "norm").pvalue > 0.001
