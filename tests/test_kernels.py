import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import jaxjm as jm
from benchmarks import cohorts
from jaxjm import kernels as k
from tests.helpers import build, risks, slow

pytestmark = pytest.mark.usefixtures("x64")

D = np.array([[1, 0.05], [0.05, 0.04]])
TIMES, VALUES, AGE = np.array([0, 1.4, 3.1]), np.array([0.9, 1.0, 1.6]), 55.0
HORIZONS = np.array([1.0, 3.0])
FINE = k.GaussHermite(25)


def make_model(alpha=1.2, shape=0.8, baseline=None, effects=None):
    line = (k.Column(), k.Column(k.LINEAR))
    marker = k.GaussianMarker(line, line, jnp.array([0.5, 0.1]), jnp.array(0.4))
    baseline = baseline or k.WeibullBaseline(jnp.array(-6.0), jnp.array(shape))
    hazard = k.Hazard(
        baseline, (k.Column(covariate=0),), jnp.array([0.04]), (0,), jnp.array([alpha])
    )
    return k.Model((marker,), effects or k.NormalEffects(jnp.array(D)), (hazard,))


def make_patient(times=TIMES, values=VALUES, padding=jnp.nan):
    """One patient, with no batch axis and two padded visits."""
    times, values = (jnp.append(x, jnp.full(2, padding)) for x in (times, values))
    return k.Patients(jnp.array([AGE]), (k.Visits(times, values, jnp.arange(5) < 3),))


def cumulative_hazard(b, time, shape=0.8):
    def rest(t):
        return shape * np.exp(-6 + 0.04 * AGE + 1.2 * (0.5 + b[0] + (0.1 + b[1]) * t))

    return integrate.quad(rest, 0, time, weight="alg", wvar=(shape - 1, 0))[0]


def log_joint(b, time=4.0):
    mean = 0.5 + b[0] + (0.1 + b[1]) * TIMES
    prior = stats.multivariate_normal.logpdf(b, cov=D)
    return prior + stats.norm.logpdf(VALUES, mean, 0.4).sum() - cumulative_hazard(b, time)


def scipy_laplace(time):
    """The mode, and the inverse of a finite-difference Hessian there."""
    mode = optimize.minimize(
        lambda b: -log_joint(b, time), [0, 0], method="Nelder-Mead", tol=1e-10
    ).x
    steps = 1e-3 * np.eye(2)

    def second(u, v):
        return sum(i * j * log_joint(mode + i * u + j * v, time) for i in (1, -1) for j in (1, -1))

    return mode, np.linalg.inv([[-second(u, v) / 4e-6 for u in steps] for v in steps])


def test_densities_match_scipy():
    model, b = make_model(), np.array([0.3, -0.2])
    total = (
        k.log_prior(model, b)
        + k.marker_log_likelihood(model, b, make_patient())
        + k.log_survival(model, b, np.array([AGE]), 4.0)
    )
    assert_allclose(k.log_prior(model, b), stats.multivariate_normal.logpdf(b, cov=D))
    assert_allclose(total, log_joint(b), rtol=1e-9)


@pytest.mark.parametrize("shape", [0.2, 0.4, 1.0, 2.5])
def test_log_survival_handles_the_pole_and_broadcasts(shape):
    b, times = np.array([[0.3, 0.2], [-1, -0.3]]), np.array([0, 1e-8, 0.5, 12])
    result = k.log_survival(make_model(shape=shape), b[:, None], np.array([AGE]), times)
    expected = [[-cumulative_hazard(row, t, shape) for t in times] for row in b]
    assert_allclose(result, expected, rtol=1e-7)


def test_log_survival_adds_the_hazards_of_several_events():
    first, second, b = make_model(), make_model(alpha=-0.5, shape=2.0), np.array([0.3, 0.2])
    both = k.Model(first.markers, first.effects, (*first.events, *second.events))
    each = [k.log_survival(model, b, np.array([AGE]), 4.0) for model in (first, second, both)]
    assert_allclose(each[2], each[0] + each[1])


def test_laplace_mode_matches_an_optimiser():
    mode, covariance = scipy_laplace(4.0)
    result = k.laplace_mode(make_model(), make_patient(), 4.0)
    assert_allclose(result.mode, mode, atol=1e-6)
    assert_allclose(result.covariance, covariance, rtol=1e-4)


def test_the_mode_is_found_far_from_the_markers_own_solution():
    model, patient = make_model(), make_patient(values=VALUES + 60)

    def objective(b):
        survival = k.log_survival(model, b, patient.covariates, 4.0)
        return k.log_prior(model, b) + k.marker_log_likelihood(model, b, patient) + survival

    assert_allclose(jax.grad(objective)(k.laplace_mode(model, patient, 4.0).mode), 0, atol=1e-6)


def test_posterior_matches_a_dense_grid():
    axes = np.linspace(-2, 2.5, 41), np.linspace(-0.8, 0.9, 41)
    b = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    mass = np.exp([log_joint(row) for row in b]) * np.diff(axes[0])[0] * np.diff(axes[1])[0]
    result = k.posterior(make_model(), make_patient(), 4.0)
    assert_allclose(result.log_evidence, np.log(mass.sum()), atol=1e-6)
    assert_allclose(result.mean, np.average(b, 0, mass), atol=1e-6)
    assert_allclose(result.covariance, np.cov(b.T, aweights=mass, ddof=0), atol=1e-6)


def test_plug_in_and_laplace_follow_their_definitions():
    def log_integral(time):
        mode, covariance = scipy_laplace(time)
        return log_joint(mode, time) + np.log(np.linalg.det(covariance)) / 2

    mode = scipy_laplace(4.0)[0]
    plug_in = [-np.expm1(log_joint(mode, 4 + u) - log_joint(mode)) for u in HORIZONS]
    laplace = [-np.expm1(log_integral(4 + u) - log_integral(4.0)) for u in HORIZONS]
    for method, expected in ((k.PlugIn(), plug_in), (k.Laplace(), laplace)):
        result = k.risk(make_model(), make_patient(), 4.0, HORIZONS, method)
        assert_allclose(result.value[0], expected, atol=1e-5)
        assert np.isnan(result.error).all()


PIECEWISE = {"baseline": lambda: k.PiecewiseBaseline(jnp.array([-6.0, -5.0, -5.5]), (2.0, 6.0))}
DISCRETE = {
    "effects": lambda: k.DiscreteEffects(jnp.array([[0, 0], [0.5, 0.1]]), jnp.array([0.4, 0.6]))
}


@pytest.mark.parametrize(
    ("method", "alpha", "landmark", "parts"),
    [
        (FINE, 1.2, 4.0, {}),
        (FINE, 0.0, 4.0, {}),
        (FINE, 1.2, 0.0, {}),
        (FINE, -0.8, 4.0, PIECEWISE),
        slow(k.Laplace(), 1.2, 4.0, {}),
        slow(k.PlugIn(), 1.2, 4.0, {}),
        (None, 1.2, 4.0, DISCRETE),
    ],
)
def test_risk_gradients_match_finite_differences(method, alpha, landmark, parts):
    model = make_model(alpha, **{name: make() for name, make in parts.items()})
    flat, unflatten = ravel_pytree((model, jnp.array(TIMES - 0.01), jnp.array(VALUES)))

    @jax.jit
    @jax.value_and_grad
    def risk(flat):
        model, times, values = unflatten(flat)
        return k.risk(model, make_patient(times, values), landmark, HORIZONS, method).value.sum()

    expected = [(risk(flat + x)[0] - risk(flat - x)[0]) / 2e-6 for x in 1e-6 * np.eye(len(flat))]
    assert_allclose(risk(flat)[1], expected, rtol=1e-4, atol=1e-7)


@pytest.mark.slow
def test_posterior_gradients_match_finite_differences():
    @jax.jit
    @jax.value_and_grad
    def summary(alpha):
        model, patient = make_model(alpha), make_patient()
        result = k.posterior(model, patient, 4.0)
        return result.log_evidence + result.mean.sum() + k.laplace_mode(model, patient, 4.0).mode[1]

    for alpha in (0.0, 1.2):
        expected = (summary(alpha + 1e-6)[0] - summary(alpha - 1e-6)[0]) / 2e-6
        assert_allclose(summary(alpha)[1], expected, rtol=1e-5)


def test_padding_and_later_visits_reach_no_value_and_no_gradient():
    log_time = (k.Column(), k.Column(k.TimeFunction(lambda t: jnp.log(t + 1))))
    marker = k.GaussianMarker(log_time, log_time, jnp.array([0.5, 0.1]), jnp.array(0.4))
    model = eqx.tree_at(lambda m: m.markers, make_model(), (marker,))

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def evaluate(arguments):
        model, patient = arguments
        risk = k.risk(model, patient, 2.0, HORIZONS, k.GaussHermite(5)).value.sum()
        return risk + k.posterior(model, patient, 2.0, nodes=3).log_evidence

    expected = ravel_pytree(evaluate((model, make_patient(padding=0.0))))[0]
    assert np.isfinite(expected).all()
    for junk in (np.nan, np.inf, -5.0):
        patient = make_patient(values=np.append(VALUES[:2], junk), padding=junk)
        assert_allclose(ravel_pytree(evaluate((model, patient)))[0], expected)


@pytest.mark.slow
def test_vmap_over_patients_and_over_parameters(standard, tables):
    model, patients = standard.kernel_model, standard.arrays(*tables)
    landmarks, horizons = np.linspace(0, 5, 40), np.array([3.0, 1.0])

    def risk(model, patients, landmark):
        return k.risk(model, patients, landmark, horizons, FINE).value

    whole = jax.jit(risk)(model, patients, landmarks)
    assert whole.shape == (40, 1, 2)
    assert_allclose(
        jax.jit(jax.vmap(risk, (None, 0, 0)))(model, patients, landmarks), whole, atol=1e-12
    )
    other = jax.tree.map(lambda x: 0.9 * x, model)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), other, model)
    assert_allclose(
        jax.jit(jax.vmap(risk, (0, None, None)))(stacked, patients, landmarks)[1], whole, atol=1e-12
    )
    scores = jm.score(model, patients, landmarks, horizons)
    assert scores.settled.all()
    assert_allclose(scores.risk[20:], whole[20:], atol=1e-4)
    by_table = risks(
        standard, tables[0], tables[1].assign(s=landmarks), landmark="s", horizons=horizons
    )
    assert_allclose(scores.risk[:, 0], by_table, atol=1e-12)


@pytest.mark.parametrize("x64_mode", [True, False])
def test_kernels_take_their_precision_from_their_inputs(x64_mode):
    arguments = make_model(), make_patient()
    expected = k.risk(*arguments, 4.0, HORIZONS, FINE).value
    single = jax.tree.map(
        lambda x: np.asarray(x, x.dtype if x.dtype == bool else np.float32), arguments
    )
    with jax.enable_x64(x64_mode):
        risk = jax.jit(lambda m, p: k.risk(m, p, 4, [1, 3], FINE))(*single)
        others = jax.jit(lambda m, p: (k.posterior(m, p, 4.0), k.laplace_mode(m, p, 4.0)))(*single)
    assert {leaf.dtype for leaf in jax.tree.leaves((risk, others))} == {np.dtype("float32")}
    assert_allclose(risk.value, expected, atol=1e-5)


def test_kernels_refuse_what_they_cannot_do():
    with pytest.raises(jm.ArgumentError, match="need a method"):
        k.risk(make_model(), make_patient(), 4.0, HORIZONS)
    with pytest.raises(jm.ArgumentError, match="no Laplace mode"):
        k.laplace_mode(make_model(effects=DISCRETE["effects"]()), make_patient(), 4.0)
    assert np.isnan(k.risk(make_model(), make_patient(), 4.0, -HORIZONS, FINE).value).all()


def test_the_baseline_of_the_speed_benchmark_computes_the_same_risks(standard):
    from benchmarks import plain_vmap

    scenario = cohorts.SCENARIOS["standard"]
    tables = cohorts.at_risk(scenario, 64)
    baseline = plain_vmap.compiled(scenario, plain_vmap.padded(*tables), chunk=64)()
    assert_allclose(risks(standard, *tables), baseline, atol=3e-4)


def test_a_marker_outside_the_hazard_changes_nothing():
    predictor = build(event="1", gamma={})
    patient = k.Patients(jnp.zeros(0), make_patient().visits)
    result = k.risk(predictor.kernel_model, patient, 4.0, HORIZONS, FINE)
    assert_allclose(result.value[0], -np.expm1(np.exp(-4) * (4**1.2 - (4 + HORIZONS) ** 1.2)))


@pytest.mark.slow
def test_gradients_on_a_cut_and_in_the_covariance():
    model, b = (
        make_model(alpha=0.0, baseline=k.PiecewiseBaseline(np.log([0.1, 0.1]), np.array([2]))),
        np.zeros(2),
    )
    assert_allclose(jax.grad(lambda t: k.log_survival(model, b, np.zeros(1), t))(2.0), -0.1)
    gradient = jax.grad(lambda m: k.laplace_mode(m, make_patient(), 4.0).mode.sum())(make_model())
    assert gradient.effects.covariance[0, 1] == gradient.effects.covariance[1, 0] != 0


def test_score_checks_its_arrays(standard, tables):
    model, patients = standard.kernel_model, standard.arrays(*tables)
    with pytest.raises(jm.ArgumentError, match="kernel_model"):
        jm.score(standard, patients, 5, [1])
    with pytest.raises(jm.ArgumentError, match="patients first"):
        jm.score(model, k.Patients(patients.covariates[:2], patients.visits), 5, [1])
    with pytest.raises(jm.ArgumentError, match="last axis of 2"):
        k.marker_log_likelihood(model, np.zeros(1), patients)
    with pytest.raises(IndexError):
        jm.score(model, k.Patients(patients.covariates[:, :1], patients.visits), 5, [1])
    unseen = k.Patients(patients.covariates, jax.tree.map(lambda x: x[:, :0], patients.visits))
    assert_allclose(
        jm.score(model, unseen, 5, [1, 3, 5]).risk[:, 0], risks(standard, tables[0][:0], tables[1])
    )
