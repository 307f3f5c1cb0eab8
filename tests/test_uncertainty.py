"""`predict(..., uncertainty=True)`."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.catalogue import CASES
from jaxjm.design.naming import Flat, entries
from jaxjm.scoring.parameter_rules import build_normal_rules, normal_draws
from tests.helpers import CALL, build, estimates, known_case, risks

COLUMNS = ["risk", "lower", "upper"]
NO_RANDOM_SLOPE = replace(cohorts.SCENARIOS["standard"], D=np.diag([1, 0]))


def test_it_matches_the_average_over_all_draws(posterior, tables):
    each = np.array([risks(posterior.draw(k), *tables).ravel() for k in range(1000)])
    found = posterior.predict(*tables, uncertainty=True, **CALL)
    assert set(found.flag) == {""}
    assert (np.abs(found.risk - each.mean(0)) < found.error + 1e-4).all()
    assert found.error.max() <= 0.002 < np.abs(risks(posterior, *tables).ravel() - found.risk).max()
    for name, level in ("lower", 0.025), ("upper", 0.975):
        assert_allclose((each < found[name].to_numpy()).mean(0), level, atol=0.015)
    one = tables[0][tables[0].id == tables[1].id[0]], tables[1][:1]
    tight = posterior.predict(*one, uncertainty=True, tolerance=1e-5, level=0.5, **CALL)
    assert_allclose(tight.risk, each[:, :3].mean(0), atol=5e-5)
    assert_allclose((each[:, :3] < tight.upper.to_numpy()).mean(0), 0.75, atol=0.02)


@pytest.mark.slow
def test_the_tolerance_holds_where_the_parameters_are_poorly_known():
    sparse = cohorts.SCENARIOS["sparse"]
    fit, new = cohorts.model().fit(*cohorts.simulate(sparse, 400, 3)), cohorts.at_risk(sparse, 8)
    flat = Flat(fit.design, fit.kernel_model)
    draws = normal_draws(flat, estimates(fit).to_numpy(), fit.covariance.to_numpy())
    each = [risks(fit.with_parameters(flat.parameters(row)), *new) for row in draws]
    assert_allclose(risks(fit, *new, uncertainty=True), np.mean(each, 0), atol=0.002)


def test_a_fit_is_near_its_posterior_whatever_the_batch(posterior, fitted, tables):
    visits, patients = tables
    found = fitted.predict(visits, patients, uncertainty=True, **CALL)[COLUMNS]
    assert_allclose(
        found, posterior.predict(*tables, uncertainty=True, **CALL)[COLUMNS], atol=0.025
    )
    alone = fitted.predict(
        visits[visits.id == patients.id[0]], patients[:1], uncertainty=True, **CALL
    )
    assert_allclose(alone[COLUMNS], found[:3], atol=1e-12)


def test_a_fit_does_not_depend_on_the_unit_of_time(trial, fitted, tables):
    def in_seconds(visits, patients):
        return visits.assign(t=3e7 * visits.t), patients.assign(time=3e7 * patients.time)

    call = {"landmark": 15e7, "horizons": 3e7 * np.array(CALL["horizons"]), "uncertainty": True}
    found = cohorts.model().fit(*in_seconds(*trial)).predict(*in_seconds(*tables), **call)
    assert_allclose(found.risk, risks(fitted, *tables, uncertainty=True).ravel(), atol=5e-4)


def test_missing_and_certain_risks(posterior, trial):
    visits, patients = trial[0][trial[0].id < 12], trial[1][:12]
    found = posterior.predict(visits, patients, landmark=5, times=[5, 5.001, 500], uncertainty=True)
    assert found.risk.isna().equals(found.lower.isna()) and found.risk.isna().equals(
        found.upper.isna()
    )
    assert (found[found.time == 5].dropna()[COLUMNS] == 0).all(axis=None)
    soon = found[found.time == 5.001].dropna()
    assert ((soon.lower > 0) & (soon.lower < soon.risk) & (soon.risk < soon.upper)).all()


@pytest.mark.parametrize("name", [*(x for x in CASES if x.startswith("combined")), "discrete"])
def test_normal_draws_are_valid_and_have_the_fits_moments(name):
    states = {"states": [[0, 0], [1, 0.1]], "masses": [0.3, 0.7]}
    known = (
        known_case(name) if name in CASES else build(effects=states, random_effects=jm.Discrete(2))
    )
    flat, rng = Flat(known.design, known.kernel_model), np.random.default_rng(0)
    mean = np.array([entry.value for entry in entries(known.design, known.parameters)])
    root = rng.normal(size=(len(mean), 200)) * (0.1 * np.abs(mean) + 1e-3)[:, None] / 200**0.5
    if name == "discrete":
        root[flat.names.index("mass[1]")] = -root[flat.names.index("mass[0]")]
    draws, spread = normal_draws(flat, mean, root @ root.T), np.linalg.norm(root, axis=1)
    assert_allclose((draws.mean(0) - mean) / spread, 0, atol=1e-3)
    assert_allclose((np.cov(draws.T) - root @ root.T) / np.outer(spread, spread), 0, atol=0.15)
    for row in normal_draws(flat, mean, 9 * root @ root.T)[:20]:
        known.with_parameters(flat.parameters(row))  # which checks them


@pytest.fixture(scope="module")
def singular_fit():
    """A fit whose random effects have a correlation of 1 or -1, and its tables."""
    tables = cohorts.simulate(NO_RANDOM_SLOPE, 300, seed=0)
    with pytest.warns(jm.FitWarning, match="variance at 0"):
        return cohorts.model().fit(*tables), tables


def test_a_singular_covariance_gives_the_reduced_models_intervals(singular_fit, tmp_path):
    fit, training = singular_fit
    tables = cohorts.at_risk(NO_RANDOM_SLOPE, 20, seed=99)
    actual = fit.predict(*tables, uncertainty=True, **CALL)
    expected = cohorts.model(random="1").fit(*training).predict(*tables, uncertainty=True, **CALL)
    assert set(actual.flag) == {""}
    assert_allclose(actual[COLUMNS], expected[COLUMNS], atol=0.03)
    assert_allclose(actual.upper - actual.lower, expected.upper - expected.lower, 0.1, atol=0.01)
    fit.save(tmp_path / "fit.json")
    assert jm.load(tmp_path / "fit.json").predict(*tables, uncertainty=True, **CALL).equals(actual)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxjm.FitWarning")
def test_a_singular_covariance_gives_the_bootstraps_intervals(singular_fit):
    fit, tables = singular_fit[0], cohorts.at_risk(NO_RANDOM_SLOPE, 20, seed=99)
    values = estimates(fit).to_numpy()
    scenario = cohorts.Scenario(
        tuple(values[:3]), values[3], values[[[4, 5], [5, 6]]], *values[10:], values[7:9], values[9]
    )
    refits = (cohorts.model().fit(*cohorts.simulate(scenario, 300, seed)) for seed in range(60))
    expected = 2 * 1.96 * np.std([risks(x, *tables).ravel() for x in refits], axis=0, ddof=1)
    actual = fit.predict(*tables, uncertainty=True, **CALL)
    assert np.median((actual.upper - actual.lower) / expected) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("pivot", [0, 1e-5, 1e-3, 0.01])
@pytest.mark.parametrize("singular_index", [0, 1])
def test_draws_are_valid_near_a_singular_covariance(standard, pivot, singular_index):
    """The estimates' covariance is the linearisation of independent errors in a Cholesky factor."""
    flat, rng = Flat(standard.design, standard.kernel_model), np.random.default_rng(0)
    mean = np.array([entry.value for entry in entries(standard.design, standard.parameters)])
    root = rng.normal(size=(len(mean), 200)) * 0.05 / 200**0.5
    indices = [[6, 5, 4], [4, 5, 6]][singular_index]
    mean[indices] = 1, 0.1, 0.1**2 + pivot**2 + 1e-9
    root[indices] = np.array([[2, 0, 0], [0.1, 1, 0], [0, 0.2, 2 * pivot]]) @ root[indices]
    rules = build_normal_rules(flat, mean, root @ root.T)
    errors = np.linalg.norm(root, axis=1)
    assert_allclose((rules.draws.mean(0) - mean) / errors, 0, atol=0.4)
    assert_allclose(rules.draws.std(0) / errors, 1, atol=0.1)
    for row in rules.draws[:20]:
        standard.with_parameters(flat.parameters(row))  # which checks them
    variances = [np.diag(model.effects.covariance) for model in rules[rules.sizes[0]].models]
    assert_allclose(np.mean(variances, 0), rules.draws[:, [4, 6]].mean(0), rtol=0.02)


def test_refusals(standard, fitted, tables):
    with pytest.raises(jm.ArgumentError, match="needs a fit or a posterior"):
        risks(standard, *tables, uncertainty=True)
    with pytest.raises(jm.ArgumentError, match="level must be"):
        risks(fitted, *tables, uncertainty=True, level=95)
    with pytest.raises(jm.ArgumentError, match="only with uncertainty"):
        risks(fitted, *tables, level=0.9)
