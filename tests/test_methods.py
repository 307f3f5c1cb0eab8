"""Fixed rules, accuracy options, progress and compilation."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.catalogue import CASES
from jaxjm.execution import progress
from tests.helpers import CALL, build, compilations, known_case, risks, slow


@pytest.fixture(scope="module")
def sparse():
    scenario = cohorts.SCENARIOS["sparse"]
    visits, patients = cohorts.at_risk(scenario, 20)
    truth = [cohorts.settled_risk(scenario, visits, p, **CALL) for p in patients.itertuples()]
    return cohorts.predictor(scenario), (visits, patients), np.array(truth)


def test_fixed_gauss_hermite_converges_and_owns_up_to_its_error(sparse):
    predictor, tables, truth = sparse
    results = [predictor.predict(*tables, method=jm.GaussHermite(n), **CALL) for n in (5, 15, 61)]
    errors = [np.abs(result.risk - truth.ravel()) for result in results]
    assert errors[0].max() > 10 * errors[1].max() > 100 * errors[2].max()
    assert errors[2].max() < 2e-6
    for result, error in zip(results, errors, strict=True):
        assert (error <= result.error + 1e-6).all()
        assert (result.flag == "").all()


@pytest.mark.parametrize(
    ("method", "least", "most"), [("laplace", 1e-3, 0.15), ("plug-in", 0.1, 0.5)]
)
def test_approximations_are_as_rough_as_expected(sparse, method, least, most):
    predictor, tables, truth = sparse
    result = predictor.predict(*tables, method=method, **CALL)
    assert least < np.abs(result.risk - truth.ravel()).max() < most
    assert result.error.isna().all()
    assert (result.flag == "").all()


@pytest.mark.parametrize(
    ("kind", "draws", "bound"), [(jm.MonteCarlo, 5000, 0.03), (jm.QuasiMonteCarlo, 4096, 0.006)]
)
def test_sampling_is_seeded_and_within_its_error(sparse, kind, draws, bound):
    predictor, tables, truth = sparse
    result = predictor.predict(*tables, method=kind(draws, seed=1), **CALL)
    error = np.abs(result.risk - truth.ravel())
    assert error.max() < bound
    assert (error < result.error).mean() > 0.9
    assert error.mean() > result.error.mean() / 30
    assert_array_equal(risks(predictor, *tables, method=kind(draws, seed=1)).ravel(), result.risk)
    assert (risks(predictor, *tables, method=kind(draws, seed=2)).ravel() != result.risk).all()


@pytest.mark.parametrize("method", ["gauss-hermite", "laplace", "plug-in", "monte-carlo"])
def test_every_method_runs_in_float32(standard, tables, method):
    single = standard.predict(*tables, method=method, precision="float32", **CALL)
    assert_allclose(single.risk, risks(standard, *tables, method=method).ravel(), atol=1e-4)
    assert (single.flag == "").all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "plugin"}, "Did you mean 'plug-in'"),
        ({"method": jm.Laplace}, "Unknown method"),
        ({"method": ["laplace"]}, "Unknown method"),
        ({"precision": ["float32"]}, "precision must be"),
        ({"method": "laplace", "tolerance": 1e-3}, "cannot promise a tolerance"),
        ({"precision": "float32", "tolerance": 1e-6}, "float32, tolerance must be at least 0.0001"),
        ({"precision": "half"}, "'float64' or 'float32'"),
        ({"tolerance": 0}, "at least 1e-10"),
        ({"tolerance": float("nan")}, "tolerance"),
        ({"horizons": [1, -1]}, "horizons must be"),
        ({"horizons": np.array([3], "timedelta64[D]")}, "horizons must be"),
        ({"horizons": []}, "horizons must be"),
        ({"horizons": np.arange(20_000)}, "limit of 10,000"),
        ({"horizons": None}, "either horizons"),
        ({"times": [6]}, "either horizons"),
        ({"horizons": None, "times": [4, 6]}, "before the landmark 5"),
        ({"landmark": -1}, "landmark must be"),
        ({"landmark": np.datetime64("2020-01-01")}, "times are numbers"),
    ],
)
def test_bad_options_are_refused(standard, tables, options, message):
    with pytest.raises(jm.ArgumentError, match=message):
        standard.predict(*tables, **CALL | options)


def test_bad_method_settings_are_refused(tables):
    with pytest.raises(jm.ArgumentError, match="nodes must be"):
        jm.GaussHermite(0)
    with pytest.raises(jm.ArgumentError, match="power of two"):
        jm.QuasiMonteCarlo(1000)
    discrete = build(effects={"states": [[0, 0]], "masses": [1]}, random_effects=jm.Discrete(1))
    with pytest.raises(jm.ArgumentError, match="summed exactly"):
        discrete.predict(*tables, method="laplace", **CALL)


def test_progress_goes_to_standard_error_only_on_long_runs(standard, monkeypatch, capsys):
    tables = cohorts.at_risk(cohorts.SCENARIOS["standard"], 6000)
    for quiet_seconds, option, shown in [
        (1e9, None, False),
        (0, None, True),
        (0, False, False),
        (1e9, True, True),
    ]:
        monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)
        standard.predict(*tables, progress=option, **CALL)
        out, err = capsys.readouterr()
        assert not out
        assert ("6000/6000" in err) == shown


def test_new_sizes_parameters_landmarks_and_rules_compile_nothing():
    def score(name, n, **options):
        scenario = cohorts.SCENARIOS[name]
        visits, patients = cohorts.at_risk(scenario, n)
        cohorts.predictor(scenario).predict(visits.groupby("id").head(8), patients, **options)

    with compilations() as compiled:
        score("standard", 1, landmark=5, horizons=range(1, 8))
        first = len(compiled)
        score("standard", 9000, landmark=4, horizons=range(2, 9))
        score("sparse", 37, landmark=0, horizons=range(1, 8), tolerance=1e-7)
    assert 1 <= first <= 2
    assert len(compiled) == first


def test_the_global_precision_is_left_alone(standard, tables):
    assert risks(standard, *tables).dtype == np.float64
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("name", [slow("standard"), slow("competing_risks")])
def test_nuts_over_the_random_effects_agrees_with_brute_force(name):
    case = CASES[name]
    tables = case.at_risk(4)
    result = known_case(name).predict(*tables, method=jm.NUTS(2048), **CALL)
    assert (np.abs(result.risk - case.true_risk(*tables).ravel()) < 1.5 * result.error).all()
    assert result.error.max() < 0.03
