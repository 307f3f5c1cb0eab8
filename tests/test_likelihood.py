"""The marginal likelihood and its derivatives, against brute force and finite differences."""

from dataclasses import replace

import equinox as eqx
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import stats
from scipy.interpolate import BSpline

import jaxjm as jm
from benchmarks import cohorts
from jaxjm.design.records import code_study
from jaxjm.fitting.integration import Integration
from jaxjm.kernels.likelihood import log_likelihood_and_score
from tests.brute_force import powers, whole_records
from tests.helpers import slow

STANDARD, SPARSE = cohorts.SCENARIOS["standard"], cohorts.SCENARIOS["sparse"]
KNOTS, COEFFICIENTS = [0, 2, 5, 9], [-8, -7, -7.5, -6.5, -8, -7]
STATES = {"states": [[-1, 0], [0.5, 0.2], [1, -0.1]], "masses": [0.3, 0.5, 0.2]}

pytestmark = pytest.mark.usefixtures("x64")


def spline_hazard(t):
    return np.exp(BSpline(np.pad(KNOTS, 3, mode="edge"), COEFFICIENTS, 3)(np.minimum(t, KNOTS[-1])))


def case(name):
    """A model, its parameters, a few patients, and what brute force needs to know."""
    scenario = SPARSE if name == "sparse" else STANDARD
    given, options, brute = cohorts.parameters(scenario), {}, {}
    if name == "spline":
        options, brute = {"baseline": jm.Spline()}, {"baseline": spline_hazard, "knots": KNOTS}
        given["events"]["death"]["baseline"] = {"coefficients": COEFFICIENTS, "knots": KNOTS}
    elif name == "discrete":
        options, given["random_effects"] = {"random_effects": jm.Discrete(3)}, STATES
    elif name == "quadratic":
        options, brute = {"random": "1 + t + I(t**2)"}, {"z": powers(0, 1, 2), "grid": 41}
        given["random_effects"] = {"covariance": np.diag([1, 0.03, 1e-4])}
    elif name == "sparse":
        brute = {"grid": 201}
    return cohorts.model(**options), given, cohorts.simulate(scenario, 12, seed=2), brute


@pytest.mark.parametrize("name", ["standard", "sparse", "spline", "discrete", "quadratic"])
def test_likelihood_and_random_effects_match_brute_force(name):
    model, given, tables, brute = case(name)
    values, means, covariances = whole_records(given, *tables, **brute)
    known = model.with_parameters(given)
    outcomes = jm.kernels.Outcomes(tables[1].time.to_numpy(), tables[1][["status"]].to_numpy() > 0)
    found = jm.kernels.marginal_log_likelihood(known.kernel_model, known.arrays(*tables), outcomes)
    assert_allclose(found, values, atol=1e-5, rtol=0)
    effects, q = known.random_effects(*tables).set_index("id").to_numpy(), means.shape[1]
    spread = np.sqrt(covariances.diagonal(axis1=1, axis2=2))
    assert_allclose((effects[:, :q] - means) / (spread + 1e-9), 0, atol=3e-4)
    rows, columns = np.tril_indices(q)
    scale = spread[:, rows] * spread[:, columns] + 1e-9
    assert_allclose((effects[:, q:] - covariances[:, rows, columns]) / scale, 0, atol=3e-4)


@pytest.fixture(scope="module")
def sparse_likelihood():
    """The function, its compiled gradient, and the tables."""
    tables = cohorts.simulate(SPARSE, 12, seed=2)
    likelihood = cohorts.model().log_likelihood(*tables, nodes=100)
    return likelihood, jax.jit(jax.value_and_grad(likelihood)), tables


def differences(function, x, step=1e-5):
    steps = step * np.eye(len(x))
    return np.array([(function(x + s) - function(x - s)) / (2 * step) for s in steps])


@pytest.mark.parametrize("alpha", [2.0, 0.0, 1e-9, -1.0])
def test_the_gradient_matches_finite_differences(sparse_likelihood, alpha):
    _, value_and_grad, tables = sparse_likelihood
    flat, unflatten = ravel_pytree(cohorts.parameters(replace(SPARSE, alpha=alpha)))
    value, gradient = value_and_grad(unflatten(flat))
    numerical = differences(lambda x: value_and_grad(unflatten(x))[0], flat, 1e-6)
    assert_allclose(ravel_pytree(gradient)[0], numerical, rtol=1e-5, atol=1e-5)
    assert abs(gradient["events"]["death"]["coefficients"]["value(y)"]) > 0.1
    assert value == pytest.approx(
        whole_records(unflatten(flat), *tables, grid=201)[0].sum(), abs=1e-5
    )


@pytest.mark.parametrize("name", [slow("spline"), "discrete"])
def test_the_gradient_in_other_models(name):
    model, _, tables, _ = case(name)
    likelihood = model.log_likelihood(*tables)
    value_and_grad = jax.jit(jax.value_and_grad(lambda x: likelihood(likelihood.constrain(x))))
    free = np.random.default_rng(0).normal(0, 0.2, len(likelihood.start))
    numerical = differences(lambda x: value_and_grad(x)[0], free)
    assert_allclose(value_and_grad(free)[1], numerical, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_a_users_optimiser_and_hessian_reproduce_the_fit(trial, fitted):
    likelihood = cohorts.model().log_likelihood(*trial, nodes=12, time_nodes=16)
    value_and_grad = jax.jit(jax.value_and_grad(lambda x: -likelihood(likelihood.constrain(x))))
    optimiser = optax.adam(optax.cosine_decay_schedule(0.1, 300))
    free = likelihood.start
    state, update = optimiser.init(free), jax.jit(optimiser.update)
    for _ in range(300):
        value, gradient = value_and_grad(free)
        step, state = update(gradient, state)
        free = optax.apply_updates(free, step)
    assert -value == pytest.approx(fitted.log_likelihood, abs=1e-3)
    found = likelihood.predictor(likelihood.constrain(free)).parameters
    assert_allclose(ravel_pytree(found)[0], ravel_pytree(fitted.parameters)[0], atol=1e-3)
    hessian = jax.jit(jax.jacfwd(lambda x: value_and_grad(x)[1]))(free)
    slopes = jax.jit(jax.jacfwd(lambda x: ravel_pytree(likelihood.constrain(x))[0]))(free)
    errors = np.sqrt(np.diag(slopes @ np.linalg.inv(hessian) @ slopes.T))
    assert_allclose(errors, ravel_pytree(fitted.standard_errors)[0], rtol=2e-3)


@pytest.mark.slow
def test_the_kernel_is_differentiable_in_the_data(standard):
    visits, patients = cohorts.simulate(STANDARD, 1, seed=3)
    record = jax.tree.map(lambda x: x[0], standard.arrays(visits, patients))
    outcome = jm.kernels.Outcomes(patients.time[0], np.array([True]))

    def log_likelihood(values):
        changed = eqx.tree_at(lambda p: p.visits[0].values, record, values)
        return jm.kernels.marginal_log_likelihood(standard.kernel_model, changed, outcome, nodes=15)

    values = np.where(record.visits[0].mask, record.visits[0].values, np.nan)
    value_and_grad = jax.jit(jax.value_and_grad(log_likelihood))
    numerical = differences(lambda x: value_and_grad(x)[0], values)
    assert_allclose(value_and_grad(values)[1], numerical, atol=1e-6)
    assert np.abs(numerical).max() > 0.1


def test_bad_arguments_are_named(sparse_likelihood, standard, tables):
    likelihood, given = sparse_likelihood[0], cohorts.parameters(SPARSE)
    with pytest.raises(jm.ModelError, match=r"covariance.*shape \(2, 2\)"):
        likelihood(given | {"random_effects": {"covariance": [1.0]}})
    with pytest.raises(jm.ModelError, match="lacks 'events'"):
        likelihood({key: given[key] for key in ("markers", "random_effects")})
    with pytest.raises(jm.ArgumentError, match="one count, or 2 of them"):
        cohorts.model().log_likelihood(*tables, nodes=(3, 3, 3))(given)


def test_under_a_spline_time_is_checked_even_where_the_next_rung_adds_none():
    """The hazard rises 20 e-folds over the last piece, but the random effects are all but known."""
    given = cohorts.parameters(cohorts.Scenario(beta=(0, 2.5, 0), D=((1e-6, 0), (0, 1e-8))))
    baseline = {"knots": [0, 0.2, 0.4, 0.6, 0.8, 1, 8], "coefficients": [-23.0] * 9}
    given["events"]["death"] = {
        "coefficients": {"trt": 0, "age": 0, "value(y)": 1.25},
        "baseline": baseline,
    }
    known = cohorts.model(jm.Spline()).with_parameters(given)
    visits = pd.DataFrame({"id": [1], "t": [0.0], "y": [0.0]})
    patients = pd.DataFrame({"id": [1], "trt": 0, "age": 0.0, "time": 8.0, "status": 0})
    integration = Integration(known.kernel_model, code_study(known.design, visits, patients))
    assert integration.ladder[0].time == integration.ladder[1].time
    kernel = log_likelihood_and_score
    integration.refine(kernel, known.kernel_model, lambda a, b: abs(a[0] - b[0]) > 1e-6)
    (found,) = integration.map(kernel, known.kernel_model, lambda _, results: results[0])
    exact = stats.norm.logpdf(0, scale=0.35) - np.exp(-23) * np.expm1(25) / 3.125
    assert found == pytest.approx(exact, abs=2e-5)
