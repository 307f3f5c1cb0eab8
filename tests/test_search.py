"""The search for the optimum: its control of quadrature error, its options and its start."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxjm as jm
from benchmarks import cohorts, small_fits
from benchmarks.catalogue import CASES
from jaxjm.design.naming import entries
from jaxjm.design.records import code_study
from jaxjm.fit import get_start_values
from jaxjm.fitting import integration
from jaxjm.fitting.cohort import CohortLikelihood
from jaxjm.fitting.start import coordinates_for
from jaxjm.fitting.trust_region import TrustRegion
from jaxjm.fitting.warm_start import WarmStart
from jaxjm.sampling import mode
from tests.brute_force import whole_records
from tests.helpers import CALL, assert_same_fit, errors, estimates, known_case, slow
from tests.test_cli import run
from tests.test_cli_fitting import FIT, TOML

STANDARD, MODEL = cohorts.SCENARIOS["standard"], cohorts.model()


@pytest.fixture
def count_passes(monkeypatch):
    """A function that fits a model, and returns the fit and its number of passes."""
    evaluate, calls = CohortLikelihood.at, []
    monkeypatch.setattr(CohortLikelihood, "at", lambda *x: calls.append(None) or evaluate(*x))

    def fit_model(model, *tables, **options):
        calls.clear()
        return model.fit(*tables, **options), len(calls)

    return fit_model


def solve_start(model, tables, start):
    """Return the parameters at which `model.fit(*tables, start=start)` begins."""
    study = code_study(model, *tables)
    with jax.enable_x64(True):
        coordinates = coordinates_for(study)
        warm_start = WarmStart(study.design, coordinates, get_start_values(start))
        kernel_model, _ = coordinates.linearised(warm_start.solve_coordinates(coordinates.start(0)))
        values = ravel_pytree(kernel_model)[0]
    return dict(
        zip(warm_start.layout.names, np.asarray(values)[warm_start.layout.positions], strict=True)
    )


def test_the_reference_log_likelihood_matches_brute_force():
    scenario = cohorts.SCENARIOS["sparse"]
    parameters, tables = cohorts.parameters(scenario), cohorts.simulate(scenario, 10)
    expected = whole_records(parameters, *tables, grid=151)[0].sum()
    actual = small_fits.compute_reference_log_likelihood(parameters, *tables)
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "seed"), [("few_events", 3), ("few_events", 9), ("few_events", 39), slow("sparse", 4)]
)
def test_the_search_does_not_exploit_quadrature_error(name, seed):
    """Under the coarsest rule, these likelihoods rise without bound as the shape goes to 0."""
    fit, error = small_fits.fit_cohort(name, seed)
    assert fit.converged
    assert abs(error) < 0.005
    tables = cohorts.simulate(small_fits.SCENARIOS[name], small_fits.PATIENT_COUNT, seed)
    truth = cohorts.parameters(small_fits.SCENARIOS[name])
    assert 0 < fit.log_likelihood - small_fits.compute_reference_log_likelihood(truth, *tables) < 20


def test_the_search_stops_where_the_finest_rule_is_inaccurate(monkeypatch):
    """With two coarse rules only, the search reaches hazards that neither resolves."""
    compute_schedule = integration.ladder
    monkeypatch.setattr(integration, "ladder", lambda *x: compute_schedule(*x)[:2])
    reject_point, rejected = TrustRegion.reject_point, []
    monkeypatch.setattr(TrustRegion, "reject_point", lambda *x: rejected.append(reject_point(*x)))
    _, error = small_fits.fit_cohort("few_events", 3)
    assert rejected
    assert abs(error) < small_fits.MAX_ERROR


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxjm.FitWarning")
def test_the_mode_search_does_not_exploit_quadrature_error(monkeypatch):
    tables = cohorts.simulate(small_fits.SCENARIOS["few_events"], 120, seed=0)
    find_optimum, optima = mode.approximately, []
    monkeypatch.setattr(
        mode, "approximately", lambda *x: optima.append(find_optimum(*x)) or optima[0]
    )
    posterior = MODEL.sample(*tables, chains=1, draws=50, warmup=50)
    maximum = MODEL.fit(*tables).log_likelihood
    assert maximum - 2 < optima[0].point.value < maximum + 0.05
    # A chain can still leave the region in which the mode's rules are valid. That must be reported.
    at_mean = small_fits.compute_reference_log_likelihood(posterior.parameters, *tables)
    assert (at_mean < maximum - 10) == any(x.kind == "integration" for x in posterior.troubles)


def test_an_ordinary_fit_needs_no_check_of_its_steps(trial, count_passes, monkeypatch):
    monkeypatch.delattr(CohortLikelihood, "measure_errors")
    assert count_passes(MODEL, *trial)[1] <= 40


def test_the_tolerance_bounds_the_distance_from_the_optimum(trial, count_passes):
    exact, exact_count = count_passes(MODEL, *trial, tolerance=1e-6)
    assert exact.converged
    for tolerance in (1e-3, 0.3):
        fit, pass_count = count_passes(MODEL, *trial, tolerance=tolerance)
        assert fit.converged
        assert ((estimates(fit) - estimates(exact)) / errors(exact)).abs().max() < tolerance + 0.005
        assert pass_count < exact_count


def test_the_iteration_limit_is_a_failure_and_the_search_can_continue(trial, fitted, tmp_path):
    with pytest.warns(jm.FitWarning, match="did not converge.*max_iterations=3"):
        MODEL.fit(*trial, max_iterations=3).save(tmp_path / "fit.json")
    stopped = jm.load(tmp_path / "fit.json")
    assert not stopped.converged
    assert [trouble.kind for trouble in stopped.troubles] == ["iteration_limit"]
    assert errors(stopped).isna().all()
    assert stopped.predict(*trial, **CALL).dropna().flag.str.contains("fit_not_converged").all()
    expected = small_fits.compute_reference_log_likelihood(stopped.parameters, *trial)
    assert stopped.log_likelihood == pytest.approx(expected, abs=0.005)
    with pytest.raises(jm.ArgumentError, match="no optimum to compare"):
        jm.likelihood_ratio_test(stopped, fitted)
    assert_same_fit(MODEL.fit(*trial, start=stopped), fitted)


def test_a_start_from_the_same_model_saves_passes(trial, fitted, standard, count_passes):
    default_count = count_passes(MODEL, *trial)[1]
    for start, max_count in (fitted, 17), (fitted.parameters, 17), (standard, default_count - 5):
        fit, pass_count = count_passes(MODEL, *trial, start=start)
        assert_same_fit(fit, fitted)
        assert pass_count <= max_count


def test_a_start_from_a_smaller_or_a_larger_model_saves_passes(trial, fitted, count_passes):
    smaller_model = cohorts.model(event="age + value(y)")
    smaller, smaller_count = count_passes(smaller_model, *trial)
    fit, pass_count = count_passes(MODEL, *trial, start=smaller)
    assert_same_fit(fit, fitted)
    assert pass_count < count_passes(MODEL, *trial)[1]
    fit, pass_count = count_passes(smaller_model, *trial, start=fitted)
    assert_same_fit(fit, smaller)
    assert pass_count < smaller_count
    expected = estimates(smaller).to_dict() | {"death: trt": 0}
    assert solve_start(MODEL, trial, smaller) == pytest.approx(expected, abs=1e-4)


def test_random_effects_are_matched_by_name(trial, fitted):
    actual = solve_start(cohorts.model(random="0 + t"), trial, fitted)
    assert actual["var(y: t)"] == pytest.approx(estimates(fitted)["var(y: t)"], rel=1e-4)


def test_a_start_may_have_other_knots_or_another_baseline(trial, fitted):
    parameters = fitted.parameters
    knots = [0, 3, 15]  # the coefficients are the line -8 + 0.1 t at the Greville abscissae
    coefficients = -8 + 0.1 * np.array([0, 1, 6, 11, 15])
    parameters["events"]["death"]["baseline"] = {"coefficients": coefficients, "knots": knots}
    model = cohorts.model(jm.Spline())
    values = [x for name, x in solve_start(model, trial, parameters).items() if "baseline" in name]
    assert len(values) > len(coefficients)
    assert_allclose([values[0], values[-1]], [-8, -8 + 0.1 * trial[1].time.max()], atol=1e-4)
    expected = model.fit(*trial)
    for start in (parameters, fitted):
        assert_same_fit(model.fit(*trial, start=start), expected, within=0.05)
    assert_same_fit(MODEL.fit(*trial, start=expected), fitted)


def test_a_start_may_have_other_levels(trial, fitted):
    def relabel_arms(*labels):
        return trial[0], trial[1].assign(trt=trial[1].trt.map(dict(enumerate(labels))))

    fit = MODEL.fit(*relabel_arms("b", "a"), start=MODEL.fit(*relabel_arms("a", "b")))
    assert fit.log_likelihood == pytest.approx(fitted.log_likelihood, abs=0.005)


@pytest.mark.parametrize(
    "changes",
    [{"alpha": 50, "shape": 1e-4}, {"intercept": 300}, {"sigma": 1e-9}, {"D": np.diag([1, 1e-14])}],
    ids=str,
)
def test_a_poor_start_gives_the_same_fit(trial, fitted, changes):
    start = cohorts.parameters(replace(STANDARD, **changes))
    assert_same_fit(MODEL.fit(*trial, start=start), fitted)


@pytest.mark.slow
def test_a_start_reproduces_every_kind_of_parameter(case_name):
    case, predictor = CASES[case_name], known_case(case_name)
    actual = solve_start(case.model, case.simulate(100), predictor)
    expected = entries(predictor.design, predictor.parameters)
    expected = {x.name: x.value for x in expected if "baseline coefficients" not in x.name}
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": 0}, "tolerance must be a number from 1e-06 to 0.5, not 0"),
        ({"tolerance": np.nan}, "tolerance must be"),
        ({"tolerance": "tight"}, "tolerance must be"),
        ({"max_iterations": 0}, "max_iterations must be a whole number"),
        ({"max_iterations": 2.5}, "max_iterations must be a whole number"),
        ({"start": "fit.json"}, r"jaxjm.load\(path\)"),
        ({"start": {"event": {}}}, "unknown key 'event'. Did you mean 'events'"),
        ({"start": {}}, "none of this model's parameters"),
        ({"start": {"markers": {"z": {"sigma": 1}}}}, "none of this model's parameters"),
        ({"start": {"markers": {"y": 1}}}, r"start\['markers'\]\['y'\] must be a dictionary"),
        ({"start": {"markers": {"y": {"sigma": -1}}}}, r"\['sigma'\] must be positive"),
        ({"start": {"markers": {"y": {"sigma": np.nan}}}}, r"\['sigma'\] must be finite"),
        ({"start": {"markers": {"y": {"sigma": [1, 2]}}}}, r"\['sigma'\] must be one number"),
        ({"start": {"random_effects": {"covariance": [[1, 2], [2, 1]]}}}, "positive definite"),
    ],
)
def test_invalid_options_raise(trial, options, message):
    with pytest.raises(jm.ArgumentError, match=message):
        MODEL.fit(*trial, **options)


def test_the_command_takes_the_search_options(trial, fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.toml").write_text(TOML)
    for name, table in zip(("visits", "patients"), trial, strict=True):
        table.to_csv(f"{name}.csv", index=False)
    fitted.save("start.json")
    result = run(f"{FIT} --max-iterations 2 -o fit.json")
    assert "The fit did not converge. The search reached max_iterations=2" in result.stderr
    result = run(f"{FIT} --max-iterations 2 --start start.json --tolerance 0.01 -o fit.json")
    assert "Warning" not in result.stderr
    assert_same_fit(jm.load("fit.json"), fitted)
