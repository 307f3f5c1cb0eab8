"""Gradients in values that a `TimeFunction` or a `Link` transform closes over."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxjm import kernels
from jaxjm.kernels import LINEAR, Column, Link, TimeFunction
from tests.helpers import slow

LINE = (Column(), Column(time=LINEAR))
VISITS = kernels.Visits(np.array([[0.0, 2.0]]), np.array([[1.0, 2.0]]), np.array([[True, True]]))
PATIENTS = kernels.Patients(np.zeros((1, 0)), (VISITS,))
OUTCOMES = kernels.Outcomes(np.array([3.0]), np.array([[True]]))
EFFECTS = np.array([0.3, -0.1])


def build_model(location, rate):
    """Return a model in which the callable at `location` closes over `rate`."""
    column = Column(time=TimeFunction(lambda time: jnp.tanh(rate * time)))
    curve, coefficients = (Column(), column), np.array([0.5, 0.18])
    marker = kernels.GaussianMarker(
        curve if location in ("fixed", "slope") else LINE,
        curve if location == "random" else LINE,
        coefficients,
        sigma=0.35,
    )
    if location == "family":
        marker = kernels.FamilyMarker(curve, curve, coefficients, kernels.PoissonFamily())
    links = {
        "transform": Link(0, transform=lambda value: jnp.tanh(rate * value)),
        "by": Link(0, by=column),
        "slope": Link(0, "slope", lag=1),
    }
    hazard = kernels.Hazard(
        kernels.WeibullBaseline(intercept=-3.0, shape=1.1),
        columns=(),
        coefficients=np.zeros(0),
        markers=(links.get(location, 0),),
        association=np.array([1.25]),
    )
    return kernels.Model((marker,), kernels.NormalEffects(np.diag([1.0, 0.03])), (hazard,))


def compute_risk(model, method):
    return kernels.risk(model, PATIENTS, 2.5, [3.0], method).value


KERNELS = {
    "likelihood": lambda model: kernels.marginal_log_likelihood(model, PATIENTS, OUTCOMES),
    "risk": lambda model: compute_risk(model, kernels.GaussHermite(25)),
    "laplace": lambda model: compute_risk(model, kernels.Laplace()),
    "plug_in": lambda model: compute_risk(model, kernels.PlugIn()),
    "sobol": lambda model: compute_risk(model, kernels.QuasiMonteCarlo(2**14)),
    "mode": lambda model: kernels.laplace_mode(model, PATIENTS, 2.5).mode,
    "posterior": lambda model: kernels.posterior(model, PATIENTS, 2.5).mean,
    "densities": lambda model: (
        kernels.log_survival(model, EFFECTS, np.zeros(0), 2.5)
        + kernels.marker_log_likelihood(model, EFFECTS, PATIENTS)
    ),
}
CASES = [
    *((name, location) for name in KERNELS for location in ("random", "transform")),
    *((name, x) for name in ("likelihood", "risk") for x in ("fixed", "by", "slope", "family")),
]
DEFAULT_CASES = [("likelihood", "fixed")]


def compute_total(kernel_name, location, rate):
    return KERNELS[kernel_name](build_model(location, rate)).sum()


@pytest.mark.parametrize(
    ("kernel_name", "location"), [case if case in DEFAULT_CASES else slow(*case) for case in CASES]
)
def test_the_gradient_matches_finite_differences(kernel_name, location, x64):
    evaluate = jax.jit(jax.value_and_grad(lambda rate: compute_total(kernel_name, location, rate)))
    expected = (evaluate(0.5001)[0] - evaluate(0.4999)[0]) / 0.0002
    assert abs(expected) > 1e-3
    assert_allclose(evaluate(0.5)[1], expected, rtol=2e-3 if kernel_name == "sobol" else 1e-5)


@pytest.mark.slow
def test_the_gradient_composes_with_other_transformations(x64):
    def compute_log_likelihood(rate):
        return compute_total("likelihood", "random", rate)

    values = jax.vmap(compute_log_likelihood)(np.array([0.499, 0.5, 0.501]))
    assert_allclose(jax.grad(compute_log_likelihood)(0.5), (values[2] - values[0]) / 0.002, 1e-4)
    curvature = jax.jit(jax.hessian(compute_log_likelihood))(0.5)
    assert_allclose(curvature, np.diff(values, 2)[0] / 0.001**2, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("location", ["random", "transform"])
def test_the_gradient_from_nuts_matches_quadrature(location, x64):
    def compute_gradient(method):
        return jax.jit(jax.grad(lambda x: compute_risk(build_model(location, x), method).sum()))(
            0.5
        )

    expected = compute_gradient(kernels.GaussHermite(25))
    assert_allclose(compute_gradient(kernels.NUTS(8192)), expected, rtol=0.1)
