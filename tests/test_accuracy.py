"""Default risks against brute force. `benchmarks/accuracy.py` does the same on more patients."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.interpolate import BSpline
from scipy.stats import norm

import jaxjm as jm
from benchmarks import cohorts
from tests import brute_force
from tests.brute_force import one_marker, powers, weibull
from tests.helpers import CALL, build, risks

SPARSE = cohorts.SCENARIOS["sparse"]
COVARIANCE = [[1, 0.05], [0.05, 0.04]]


def close(actual, truth, tolerance=1e-4):
    assert_allclose(actual, truth, rtol=0, atol=tolerance)


def line(t, patient):
    return 0.5 + 0.1 * t


def usual_baseline(t, patient):
    return weibull(-4, 1.2)(t)


def scored_and_true(scenario, landmark, horizons, n, seed, **options):
    visits, patients = cohorts.simulate(scenario, n, seed)
    visits, patients = visits[visits.id > 0], patients[["id", "trt", "age"]]
    call = {"landmark": landmark, "horizons": horizons}
    result = cohorts.predictor(scenario).predict(visits, patients, **call, **options)
    truth = [cohorts.settled_risk(scenario, visits, p, **call) for p in patients.itertuples()]
    return result, np.concatenate(truth)


@pytest.fixture
def mixed():
    """Patients with anything from no visit to several."""
    visits, patients = cohorts.simulate(cohorts.SCENARIOS["standard"], 4, 3)
    return visits[visits.groupby("id").cumcount() < visits.id**2], patients[["id", "trt", "age"]]


@pytest.mark.parametrize("name", cohorts.SCENARIOS)
@pytest.mark.parametrize(
    ("options", "bound"),
    [({}, 1e-4), ({"tolerance": 2e-6}, 3e-6), ({"precision": "float32"}, 1e-4)],
)
def test_benchmark_cohorts(name, options, bound):
    result, truth = scored_and_true(cohorts.SCENARIOS[name], 5, [1, 3, 5], 25, 1, **options)
    close(result.risk, truth, bound)
    assert (result.flag == "").all()
    assert (result.error <= bound).all()
    assert (np.abs(result.risk - truth) <= result.error + 1e-6).all()


@pytest.mark.parametrize("seed", range(56))
def test_random_scenarios(seed):
    result, truth = scored_and_true(*cohorts.random_case(seed), 3, seed)
    close(result.risk, truth)
    assert (result.flag == "").all()


@pytest.mark.parametrize("seed", [50, 93, 97, 249, 284, 299, 354, 379, 422, 545, 657, 832])
def test_scenarios_where_survival_falls_between_or_beyond_the_nodes(seed):
    scenario, landmark, horizons = cohorts.random_case(seed)
    visits, patients = cohorts.simulate(scenario, 1000, seed)
    tables, call = (
        (visits, patients[["id", "trt", "age"]]),
        {"landmark": landmark, "horizons": horizons},
    )
    default, tight = (
        risks(cohorts.predictor(scenario), *tables, tolerance=t, **call) for t in (None, 1e-8)
    )
    close(default, tight)
    worst = np.abs(default - tight).max(1).argmax()
    close(default[worst], cohorts.settled_risk(scenario, visits, patients.iloc[worst], **call))


@pytest.mark.parametrize("landmark", [0, 5])
def test_three_random_effects(mixed, landmark):
    covariance = [[1, 0.05, -0.005], [0.05, 0.06, -0.002], [-0.005, -0.002, 5e-4]]
    predictor = build(random="1 + t + I(t**2)", effects={"covariance": covariance})
    truth = one_marker(
        *mixed,
        line,
        powers(0, 1, 2),
        0.5,
        covariance,
        1,
        usual_baseline,
        landmark,
        [1, 3, 5],
        grid=81,
    )
    close(risks(predictor, *mixed, landmark=landmark), truth)


@pytest.mark.parametrize(("random", "power", "variance"), [("1", 0, 1.5), ("0 + t", 1, 0.09)])
def test_a_random_intercept_alone_and_a_slope_alone(mixed, random, power, variance):
    predictor = build(random=random, effects={"covariance": [[variance]]})
    truth = one_marker(
        *mixed, line, powers(power), 0.5, [[variance]], 1, usual_baseline, **CALL, grid=401
    )
    close(risks(predictor, *mixed), truth)


@pytest.mark.parametrize("landmarks", [[4] * 4, [0, 2, 5.5, 11]])
def test_piecewise_baseline(mixed, landmarks):
    cuts, rates = [2, 4, 6, 8, 10], np.array([-4, -2.5, -5, -3, -3.5, -4.5])
    predictor = build(baseline=jm.PiecewiseConstant(cuts), rates={"log_rates": rates})
    visits, patients = mixed[0], mixed[1].assign(start=landmarks)

    def baseline(t, patient):
        return np.exp(rates[np.searchsorted(cuts, t)])

    truth = one_marker(
        *mixed,
        line,
        powers(0, 1),
        0.5,
        COVARIANCE,
        1,
        baseline,
        landmarks,
        [1, 3, 5],
        knots=cuts,
        grid=201,
    )
    close(risks(predictor, visits, patients, landmark="start"), truth)


def test_splines_covariates_and_a_coefficient_that_varies_with_time(mixed):
    spline = "bs(t, knots=[3], degree=2, lower_bound=0, upper_bound=12)"
    hat = "bs(t, knots=[4], degree=1, lower_bound=0, upper_bound=12)"
    basis = BSpline([0, 0, 0, 3, 12, 12, 12], np.eye(4)[:, 1:], 2)
    hats = BSpline([0, 0, 4, 12, 12], np.eye(3)[:, 1:], 1)
    covariance = [[1, 0.1, 0], [0.1, 0.4, 0.3], [0, 0.3, 1.5]]
    beta = {f"{spline}[{k}]": value for k, value in enumerate([0.6, -0.3, 1.2], 1)}
    predictor = build(
        f"y ~ {spline} + log(t + 1):trt + log(age)",
        hat,
        "trt + trt:I(t > 6.5) + value(y)",
        beta={"Intercept": -1, "log(age)": 0.4, "log(t + 1):trt": -0.3, **beta},
        gamma={"trt": 0.5, "trt:I(t > 6.5)": -1.0, "value(y)": -0.9},
        effects={"covariance": covariance},
    )
    truth = one_marker(
        *mixed,
        lambda t, p: (
            -1 + 0.4 * np.log(p.age) - 0.3 * np.log(t + 1) * p.trt + basis(t) @ [0.6, -0.3, 1.2]
        ),
        lambda t: np.column_stack([np.ones_like(t), hats(t)]),
        0.5,
        covariance,
        -0.9,
        lambda t, p: weibull(-4, 1.2)(t) * np.exp(p.trt * (0.5 - (t > 6.5))),
        **CALL,
        knots=[3, 4, 6.5],
        grid=41,
    )
    assert mixed[1].trt.nunique() == 2
    close(risks(predictor, *mixed), truth)


def test_a_random_effect_for_one_group_only(mixed):
    covariance = [[1, 0.05], [0.05, 0.04]]
    scored = risks(build(random="1 + t:trt"), *mixed)
    for k, trt in enumerate(mixed[1].trt):

        def z(t, trt=trt):
            return np.column_stack([np.ones_like(t), t * trt])

        patient = mixed[1][k : k + 1]
        close(
            scored[[k]],
            one_marker(
                mixed[0], patient, line, z, 0.5, covariance, 1, usual_baseline, **CALL, grid=201
            ),
        )


def test_two_markers_on_different_schedules():
    covariance = np.array([[1, 0.05, 0.3], [0.05, 0.04, 0.02], [0.3, 0.02, 0.6]])
    model = jm.JointModel(
        {"a": jm.Marker("a ~ time", random="1 + time"), "b": jm.Marker("b ~ 1")},
        {"death": jm.Event("value(b) + value(a)", baseline=jm.Weibull())},
    )
    death = {
        "coefficients": {"value(a)": 0.8, "value(b)": -0.6},
        "baseline": {"intercept": -3, "shape": 0.8},
    }
    markers = {
        "a": {"coefficients": {"Intercept": 0.5, "time": 0.1}, "sigma": 0.4},
        "b": {"coefficients": {"Intercept": 2.0}, "sigma": 0.7},
    }
    predictor = model.with_parameters(
        {
            "markers": markers,
            "random_effects": {"covariance": covariance},
            "events": {"death": death},
        }
    )
    visits = pd.DataFrame(
        {"id": 1, "time": [0, 1, 2.5, 4], "a": [1, None, 1.9, None], "b": [2.5, 1, None, None]}
    )
    records = [
        (np.array([[1, 0, 0], [1, 2.5, 0]]), np.array([1 - 0.5, 1.9 - 0.75]), 0.4),
        (np.array([[0, 0, 1], [0, 0, 1]]), np.array([0.5, -1]), 0.7),
    ]
    truth = brute_force.true_risk(
        covariance,
        records,
        lambda t: weibull(-3, 0.8)(t) * np.exp(0.8 * (0.5 + 0.1 * t) - 0.6 * 2),
        lambda t: np.column_stack([0.8 + 0 * t, 0.8 * t, -0.6 + 0 * t]),
        **CALL,
    )
    result = predictor.predict(visits, **CALL)
    close(result.risk, truth)
    assert (result.n_visits == 3).all()


def test_discrete_effects(mixed):
    rng = np.random.default_rng(0)
    states, masses = rng.normal(0, [1, 0.3], (40, 2)), rng.dirichlet(np.ones(40))
    predictor = build(effects={"states": states, "masses": masses}, random_effects=jm.Discrete(40))
    visits, patients = mixed
    for patient, scored in zip(patients.id, risks(predictor, *mixed), strict=True):
        own = visits[(visits.id == patient) & (visits.t <= 5)]
        t, y = own.t.to_numpy(), own.y.to_numpy()
        log_weights = np.log(masses) + norm.logpdf(
            y, line(t, None) + states @ powers(0, 1)(t).T, 0.5
        ).sum(1)

        def hazard(t):
            return usual_baseline(t, None) * np.exp(line(t, None))

        close(scored, brute_force.averaged(states, log_weights, hazard, powers(0, 1), **CALL))


def test_risk_rises_from_zero_whatever_the_order_of_horizons():
    tables = cohorts.at_risk(SPARSE, 200)
    horizons = np.array([3, 0, 8, 0.5, 3, 1e-9])
    scored = risks(cohorts.predictor(SPARSE), *tables, horizons=horizons)[:, horizons.argsort()]
    assert (scored[:, 0] == 0).all()
    assert (np.diff(scored) >= 0).all()
    assert (scored <= 1).all()
    close(scored[:, 3], risks(cohorts.predictor(SPARSE), *tables)[:, 1], 2e-4)


def test_a_patient_who_cannot_reach_the_tolerance_is_flagged():
    predictor = build(effects={"covariance": [[1, 0], [0, 100.0]]}, sigma=0.05)
    visits = pd.DataFrame({"id": 1, "t": [0, 0.5, 1], "y": [0.5, 0.5, 0.6]})
    patients = pd.DataFrame({"id": [1, 2]})
    result = predictor.predict(visits, patients, landmark=1, horizons=[50], tolerance=1e-9)
    assert result.flag.tolist() == ["", "tolerance_not_met"]
    assert result.error[0] <= 1e-9 < result.error[1]
    assert 0 < result.risk[1] < 1


@pytest.mark.parametrize(
    ("term", "function"),
    [
        ("exp(-50 * t)", lambda t: np.exp(-50 * t)),
        ("I(2 ** (-40 * t))", lambda t: 2 ** (-40 * t)),
        ("exp(-400 * (t - 5) ** 2)", lambda t: np.exp(-400 * (t - 5) ** 2)),
        ("I(1 - tanh(30 * t))", lambda t: 1 - np.tanh(30 * t)),
        ("I(1 / (1 + 100 * t))", lambda t: 1 / (1 + 100 * t)),
        ("I(-log(t) / 10)", lambda t: -np.log(t) / 10),
    ],
)
def test_a_brief_spike_in_the_hazard_is_not_missed(term, function):
    constant = {"baseline": jm.PiecewiseConstant([]), "rates": {"log_rates": [-6]}}
    visit = pd.DataFrame({"id": [1], "t": 0.0, "y": 1.0})
    result = build(event=term, gamma={term: 5}, **constant).predict(visit, landmark=0, horizons=10)
    hazard = quad(
        lambda t: np.exp(-6 + 5 * function(t)), 0, 10, points=[0.01, 0.1, 4.9, 5, 5.1], limit=200
    )[0]
    assert abs(result.risk[0] + np.expm1(-hazard)) <= result.error[0] <= 1e-4


def test_a_spline_baseline_across_and_past_its_knots(tables):
    knots, coefficients = [0, 2, 6, 7], [-5, -3, -4, -2, -5, -3]
    spline = BSpline(np.pad(knots, 3, mode="edge"), coefficients, 3)
    predictor = build(baseline=jm.Spline(), rates={"coefficients": coefficients, "knots": knots})
    truth = one_marker(
        *tables,
        lambda t, p: 0.5 + 0.1 * t,
        powers(0, 1),
        0.5,
        [[1, 0.05], [0.05, 0.04]],
        1.0,
        lambda t, p: np.exp(spline(np.minimum(t, 7))),
        **CALL,
        knots=knots,
    )
    for precision in ("float64", "float32"):
        assert_allclose(risks(predictor, *tables, precision=precision), truth, atol=1e-4, rtol=0)
    assert predictor.predict(*tables, **CALL).flag[:3].tolist() == ["", *["extrapolated"] * 2]
    for bad in ([1, 2, 6, 7], [0, 6, 2, 7], [0, 7]):
        with pytest.raises(jm.ModelError, match="knots"):
            build(baseline=jm.Spline(), rates={"coefficients": coefficients, "knots": bad})
