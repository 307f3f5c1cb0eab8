"""The priors for sampling, and the coordinates that NUTS moves in."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.catalogue import CASES
from jaxjm.design.conversion import as_plain, to_parameters
from jaxjm.design.records import code_study
from jaxjm.fitting.start import coordinates_for
from jaxjm.sampling.given import checked_priors
from jaxjm.sampling.priors import Prior
from jaxjm.sampling.sites import draw, evaluate, hyper_coordinates
from jaxjm.sampling.transport import Transport
from tests.helpers import changed, known_case


def prior_of(model, tables, given=None):
    study = code_study(model, *tables)
    coordinates = coordinates_for(study)
    given = checked_priors(study.design, coordinates.origin, given)
    return study.design, Prior.of(study.design, coordinates, given)


def parameters_at(model, tables, given=None):
    """At the same arbitrary coordinates each time."""
    design, prior = prior_of(model, tables, given)
    free = np.random.default_rng(0).normal(size=len(hyper_coordinates(prior)))
    found = jax.jit(evaluate)(prior, free)
    parameters = to_parameters(design, jax.tree.map(np.asarray, found.result), as_plain)
    return jm.Predictor(design, parameters).parameters, float(found.log_density)


def test_the_defaults_give_valid_parameters(case_name, x64):
    case = CASES[case_name]
    parameters, log_density = parameters_at(case.model, case.simulate(100))
    assert jax.tree.structure(parameters) == jax.tree.structure(known_case(case_name).parameters)
    assert np.isfinite(log_density)


@pytest.mark.slow
def test_the_defaults_do_not_depend_on_units(trial, x64):
    visits, patients = trial
    other = (
        visits.assign(t=365 * visits.t, y=1000 * visits.y + 7),
        patients.assign(time=365 * patients.time, age=12 * patients.age + 2000),
    )
    prior = prior_of(cohorts.model(), trial)[1]
    sample = jax.jit(jax.vmap(lambda prior, key: numpyro.handlers.seed(prior, key)(), (None, 0)))
    keys = jax.random.split(jax.random.key(0), 20_000)
    first, second = (sample(x, keys) for x in (prior, prior_of(cohorts.model(), other)[1]))
    for pick, factor in [
        (lambda m: m.events[0].association[:, 0], 1e-3),
        (lambda m: m.events[0].coefficients[:, 1], 1 / 12),
        (lambda m: m.markers[0].coefficients[:, 1], 1000 / 365),
        (lambda m: m.markers[0].sigma, 1000),
        (lambda m: m.effects.covariance[:, 1, 1], (1000 / 365) ** 2),
        (lambda m: m.events[0].baseline.shape, 1),
    ]:
        assert stats.ks_2samp(factor * pick(first), pick(second)).pvalue > 1e-3
    assert np.std(first.events[0].coefficients[:, 1]) * patients.age.std() == pytest.approx(
        2.5, rel=0.05
    )


def test_the_coordinates_have_a_density(x64):
    """It integrates to 1, so every Jacobian is there."""

    def program():
        return draw("a", dist.Gamma(3.0, 2.0), 0.0), draw("b", dist.Uniform(-1.0, 4.0), 2.0)

    grid = np.stack(np.meshgrid(*[np.arange(-20, 20, 0.2)] * 2), -1).reshape(-1, 2)
    found = jax.jit(jax.vmap(lambda x: evaluate(program, x)))(grid)
    weights = np.exp(found.log_density) * 0.2**2
    assert_allclose([weights.sum(), *(weights @ x for x in found.result)], [1, 1.5, 1.5], rtol=1e-6)


@pytest.mark.parametrize("shrinkage", [jm.Ridge(), jm.Horseshoe(0.1)])
def test_the_transport_has_its_jacobian(trial, shrinkage, x64):
    model = changed(cohorts.model(), events={"death": jm.Event("value(y) + slope(y)")})
    prior = prior_of(model, trial, {"events": {"death": {"association": shrinkage}}})[1]
    is_hyper, rng = hyper_coordinates(prior), np.random.default_rng(0)
    assert is_hyper.sum() == (2 if isinstance(shrinkage, jm.Ridge) else 4)
    root = np.where(
        is_hyper | is_hyper[:, None], np.eye(len(is_hyper)), rng.normal(size=[len(is_hyper)] * 2)
    )
    transport, z = (
        Transport(0 * root[0], ~is_hyper * 1.0, root @ root.T),
        rng.normal(size=len(root)),
    )
    jacobian, found = jax.jit(jax.jacfwd(lambda z: transport(prior, z), has_aux=True))(z)
    assert found == pytest.approx(np.linalg.slogdet(jacobian)[1])


def test_discrete_states_are_centred(trial, x64):
    model = changed(cohorts.model(), random_effects=jm.Discrete(3))
    effects = parameters_at(model, trial)[0]["random_effects"]
    assert_allclose(np.dot(effects["masses"], effects["states"]), 0, atol=1e-12)


def death(**priors):
    return {"events": {"death": priors}}


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        (death(asociation=jm.Ridge()), "Did you mean 'association'"),
        (death(roughness=dist.HalfNormal()), "unknown 'roughness'"),
        (death(coefficients=jm.Horseshoe()), "as an event's 'association'"),
        (death(coefficients={"age": dist.Poisson(1.0)}), "continuous NumPyro distribution"),
        (death(coefficients=dist.Normal(), association=jm.Ridge()), "no term left"),
        (death(baseline={"shape": dist.Normal()}), "shape.*cannot take"),
        ({"random_effects": {"covariance": dist.Normal().expand([2, 2])}}, "cannot take"),
        ({"random_effects": {"covariance": dist.HalfNormal()}}, "has shape"),
    ],
)
def test_bad_priors_are_refused(trial, priors, message):
    with pytest.raises(jm.ArgumentError, match=message):
        cohorts.model().sample(*trial, priors=priors)


def test_a_roughness_with_no_spline_left_is_refused(trial):
    priors = death(roughness=dist.HalfNormal(), baseline={"coefficients": dist.Normal(-7.0, 3.0)})
    with pytest.raises(jm.ArgumentError, match="no spline left"):
        cohorts.model(jm.Spline()).sample(*trial, priors=priors)
