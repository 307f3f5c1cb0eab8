"""Examples small enough to check by hand."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import jaxjm as jm
from jaxjm import kernels
from tests.helpers import build

pytestmark = pytest.mark.usefixtures("x64")

CONSTANT = {"baseline": jm.PiecewiseConstant([]), "rates": {"log_rates": [0.0]}}


def record(times, values):
    visits = pd.DataFrame({"id": 1, "t": np.array(times, float), "y": np.array(values, float)})
    return visits, pd.DataFrame({"id": [1]})


def posterior(predictor, tables, landmark):
    return kernels.posterior(predictor.kernel_model, predictor.arrays(*tables), landmark)


@pytest.mark.parametrize(("gap", "variance"), [(1, 0.2222), (3, 0.1176), (4, 0.08333)])
def test_spacing(gap, variance):
    flat_intercept = {"covariance": [[1e9, 0], [0, 0.25]]}
    predictor = build(event="1", gamma={}, sigma=1, effects=flat_intercept)
    tables = record([0, gap], [0.3, 1.1])
    laplace = kernels.laplace_mode(predictor.kernel_model, predictor.arrays(*tables), 4.0)
    assert laplace.covariance[0, 1, 1] == approx(variance, abs=5e-5)
    assert posterior(predictor, tables, 4.0).covariance[0, 1, 1] == approx(variance, abs=5e-5)


@pytest.mark.parametrize(("values", "mean", "variance"), [([2], 0.4, 0.8), ([1, 3, 0, 4], 1, 0.5)])
def test_count(values, mean, variance):
    predictor = build("y ~ 0", "1", beta={}, sigma=2, effects={"covariance": [[1]]})
    result = posterior(predictor, record([0] * len(values), values), 0.0)
    assert result.mean.item() == approx(mean)
    assert result.covariance.item() == approx(variance)


def test_three_states():
    # Effect 0 sets the marker's likelihood at t = 0, effect 1 the hazard up to t = 1, and effect 2
    # the hazard after it.
    offsets = np.sqrt(-2 * np.log([0.8, 1, 0.6]))
    states = np.column_stack([offsets, np.log(-np.log([0.9, 0.8, 0.5])), np.log([0.04, 0.1, 0.25])])
    predictor = build(
        "y ~ 0",
        "0 + I(t == 0) + I((t > 0) * (t <= 1)) + I(t > 1)",
        beta={},
        sigma=1,
        effects={"states": states, "masses": [0.25, 0.5, 0.25]},
        random_effects=jm.Discrete(3),
        **CONSTANT,
    )
    tables = record([0], [0])
    assert posterior(predictor, tables, 1.0).weights[0] == approx(
        [0.2748, 0.6107, 0.1145], abs=5e-5
    )
    assert predictor.predict(*tables, landmark=1, horizons=1).risk[0] == approx(0.09422, abs=5e-6)


@pytest.mark.parametrize(
    "baseline",
    [
        {"rates": {"intercept": np.log(0.2), "shape": 1}},
        {"baseline": jm.PiecewiseConstant([4]), "rates": {"log_rates": np.log([0.2, 0.2])}},
    ],
)
def test_constant_hazard(baseline):
    predictor = build(gamma={"value(y)": 0}, **baseline)
    result = predictor.predict(*record([1], [2]), landmark=3, horizons=2)
    assert result.risk[0] == approx(0.3297, abs=5e-5)


@pytest.mark.parametrize(
    ("times", "squares", "kernel"), [([0, 1.4, 3.1], 0.0725, 0.8650), ([0, 1, 2], 3.53, 0.000859)]
)
def test_actual_times(times, squares, kernel):
    predictor = build(beta={"Intercept": 10, "t": 1.5}, sigma=0.5)
    patients = predictor.arrays(*record(times, [10.2, 12.0, 14.8]))
    log_likelihood = kernels.marker_log_likelihood(predictor.kernel_model, np.zeros(2), patients)
    log_kernel = log_likelihood.item() + 3 * np.log(0.5 * np.sqrt(2 * np.pi))
    assert -2 * 0.5**2 * log_kernel == approx(squares)
    assert np.exp(log_kernel) == approx(kernel, rel=5e-4)


@pytest.mark.parametrize(("times", "probability"), [([1, 3], 0.9933), ([1, 2], 0.9890)])
def test_two_slopes(times, probability):
    predictor = build(
        "y ~ 1",
        "0 + t",
        beta={"Intercept": 5},
        sigma=1,
        gamma={"value(y)": 0},
        effects={"states": [[0], [1]], "masses": [0.5, 0.5]},
        random_effects=jm.Discrete(2),
    )
    weights = posterior(predictor, record(times, [6, 8]), 3.0).weights
    assert weights[0, 1] == approx(probability, abs=5e-5)


def test_survival_reweights():
    effects = {"states": np.log([[0.1], [0.3]]), "masses": [0.8, 0.2]}
    predictor = build(
        "y ~ 0", "1", beta={}, effects=effects, random_effects=jm.Discrete(2), **CONSTANT
    )
    tables = record([], [])
    assert posterior(predictor, tables, 1.0).weights[0] == approx([0.8301, 0.1699], abs=5e-5)
    assert 1 - predictor.predict(*tables, landmark=1, horizons=2).risk[0] == approx(
        0.7729, abs=5e-5
    )
