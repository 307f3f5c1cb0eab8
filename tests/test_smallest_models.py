"""Every verb on the smallest models, whose empty arrays no other test reaches."""

import io
import warnings
from functools import cache

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer.util import log_density

import jaxjm as jm
from benchmarks import cohorts
from jaxjm import plots
from tests.helpers import errors, estimates, slow
from tests.test_cli import run

QUERY = {"landmark": 3, "horizons": [2]}
# The marker's formula and random terms, and the event's formula and baseline.
MODELS = {
    "nothing_but_intercepts": ("y ~ 1", "1", "1", jm.Weibull()),
    "no_covariate": ("y ~ t", "1 + t", "value(y)", jm.Spline()),
    "no_association": ("y ~ t", "1 + t", "age", jm.Weibull()),
    "one_random_effect": ("y ~ t", "0 + t", "value(y)", jm.PiecewiseConstant([])),
    "no_fixed_effect": ("y ~ 0", "1", "value(y)", jm.Weibull()),
}
DEFAULT_MODEL = "nothing_but_intercepts"

on_every_model = pytest.mark.parametrize(
    "name", [name if name == DEFAULT_MODEL else slow(name) for name in MODELS]
)


@cache
def simulate_tables():
    return cohorts.simulate(cohorts.SCENARIOS["standard"], 150, seed=1)


def select_patients(count):
    """Return the tables of `count` patients who are at risk at the landmark."""
    visits, patients = simulate_tables()
    patients = patients[patients.time > QUERY["landmark"]][:count]
    return visits[visits.id.isin(patients.id)], patients


def build_model(name):
    formula, random, hazard, baseline = MODELS[name]
    markers, events = {"y": jm.Marker(formula, random)}, {"death": jm.Event(hazard, baseline)}
    return jm.JointModel(markers, events, time="t", event_time="time", status="status")


@cache
def fit_model(name):
    return build_model(name).fit(*simulate_tables())


@cache
def sample_model(name):
    with warnings.catch_warnings(action="ignore", category=jm.FitWarning):  # too few draws
        return build_model(name).sample(*simulate_tables(), chains=1, draws=200, warmup=75)


def predict_risks(name, count=5):
    return fit_model(name).predict(*select_patients(count), **QUERY).risk.to_numpy()


def render_plot(plot, *arguments, **options):
    axes = Figure((3, 2), dpi=40).subplots()
    assert plot(*arguments, ax=axes, **options) is axes
    axes.figure.savefig(io.BytesIO(), format="raw")


def test_a_model_of_intercepts_has_the_risk_of_its_baseline():
    baseline = fit_model(DEFAULT_MODEL).parameters["events"]["death"]["baseline"]
    hazard = np.exp(baseline["intercept"]) * (5 ** baseline["shape"] - 3 ** baseline["shape"])
    assert_allclose(predict_risks(DEFAULT_MODEL), -np.expm1(-hazard), atol=1e-4)


@on_every_model
def test_fit_predict_and_save(name, tmp_path):
    fit, tables = fit_model(name), select_patients(5)
    assert fit.converged
    assert (errors(fit) > 0).all()
    bounded = fit.predict(*tables, **QUERY, uncertainty=True)
    assert ((bounded.lower < predict_risks(name)) & (predict_risks(name) < bounded.upper)).all()
    fit.save(tmp_path / "fit.json")
    loaded = jm.load(tmp_path / "fit.json")
    assert str(loaded.summary()) == str(fit.summary())
    compared = jm.compare_predictions({"fit": fit, "loaded": loaded}, *tables, **QUERY)
    assert_array_equal(compared.difference, 0)


@on_every_model
def test_the_numpyro_model_starts_near_the_fit(name, x64):
    program = build_model(name).numpyro_model(*simulate_tables())
    density = jax.eval_shape(lambda: log_density(program, (), {}, program.start)[0])
    assert density.shape == ()
    sigma = fit_model(name).parameters["markers"]["y"]["sigma"]
    assert program.start["markers.y.sigma"] == pytest.approx(sigma, rel=0.02)


@on_every_model
def test_evaluate_and_cross_validate(name):
    tables = simulate_tables()
    validation = fit_model(name).validate(*tables, **QUERY)
    for metrics in (
        fit_model(name).evaluate(*tables, **QUERY),
        build_model(name).cross_validate(*tables, **QUERY, folds=2).metrics(),
    ):
        assert 0.4 < metrics.set_index("metric").estimate["observed_over_expected"] < 2.5
    render_plot(plots.metric, validation.metrics())
    for curve in ("roc", "calibration", "net_benefit"):
        render_plot(getattr(plots, curve), getattr(validation, curve)())


@pytest.mark.slow
@on_every_model
def test_curves_histories_and_forecasts(name):
    fit, tables = fit_model(name), select_patients(5)
    curve = fit.risk_curve(*tables, landmark=3, horizon=2)
    assert_allclose(curve.risk[curve.horizon == 2], predict_risks(name), atol=2e-4)
    history = fit.risk_history(*tables, horizons=[2])
    assert history.risk.between(0, 1).all()
    forecast = fit.forecast(*tables, **QUERY)
    assert ((forecast.lower < forecast.latent_lower) & (forecast.latent_sd > 0)).all()
    gains = fit.next_measurement(*tables, **QUERY, delays=[1])
    assert gains.variance_removed.between(0, 1).all()
    render_plot(plots.risk_curve, curve)
    render_plot(plots.risk_history, history)
    render_plot(plots.forecast, forecast)
    render_plot(plots.next_measurement, gains)
    render_plot(plots.patient, fit, *select_patients(1), landmark=3, horizon=2)


@pytest.mark.slow
@on_every_model
def test_explain_and_shortcuts(name):
    fit, tables = fit_model(name), select_patients(5)
    explanation = fit.explain(*tables, **QUERY)
    assert set(explanation.evidence.flag) == {""}
    assert_allclose(explanation.sensitivity.finer_rule, predict_risks(name), atol=2e-4)
    assert np.isfinite(explanation.influence[["risk_without", "by_value", "by_time"]]).all(
        axis=None
    )
    for table in ("evidence", "sensitivity", "effects", "correlations", "timing", "influence"):
        render_plot(getattr(plots, table), getattr(explanation, table))
        render_plot(getattr(plots, table), getattr(explanation, table), id=tables[1].id.iloc[0])
    shortcuts = fit.shortcuts(*tables, **QUERY, step=1, training=simulate_tables())
    assert shortcuts.risk.between(0, 1).all()
    render_plot(plots.comparison, shortcuts)


@pytest.mark.slow
@on_every_model
def test_check_and_random_effects(name):
    """Cox-Snell residuals add up to the number of events only if the model is true."""
    fit = fit_model(name)
    tables = fit.simulate(simulate_tables()[1][["id", "age"]], visit_gap=1)
    checks = fit.check(*tables)
    assert checks.events.cox_snell.sum() == pytest.approx(tables[1].status.sum(), rel=0.2)
    for table in ("residuals", "variogram", "visit_intensity"):
        render_plot(getattr(plots, table), getattr(checks, table))
    render_plot(plots.cox_snell, checks.events)
    render_plot(plots.martingale, checks.events, tables[1][["id", "age"]])
    assert np.isfinite(fit.random_effects(*tables)).all(axis=None)


@pytest.mark.slow
@on_every_model
def test_simulate_and_log_likelihood(name, x64):
    fit, tables = fit_model(name), simulate_tables()
    visits, patients = fit.simulate(tables[1][["age"]], visit_gap=1)
    assert np.isfinite(visits.y).all()
    assert 0 < patients.status.mean() < 1
    likelihood = fit.model.log_likelihood(*tables)
    value, gradient = jax.value_and_grad(likelihood)(likelihood.constrain(likelihood.start))
    assert np.isfinite(np.hstack([np.ravel(x) for x in jax.tree.leaves(gradient)])).all()
    assert value < likelihood(fit.parameters) == pytest.approx(fit.log_likelihood, abs=0.01)


@pytest.mark.slow
@on_every_model
def test_benchmark_and_score(name):
    fit, tables = fit_model(name), select_patients(5)
    benchmark = fit.benchmark(*tables, **QUERY, precisions="float64", seconds=0.05)
    assert benchmark.table.max_error.min() < 1e-4
    render_plot(plots.accuracy, benchmark.table)
    scores = jm.score(fit.kernel_model, fit.arrays(*tables), **QUERY)
    assert_allclose(scores.risk.ravel(), predict_risks(name), atol=1e-10)


@pytest.mark.slow
@on_every_model
def test_sample_and_its_criteria(name, tmp_path):
    fit, posterior, tables = fit_model(name), sample_model(name), simulate_tables()
    distances = (estimates(posterior) - estimates(fit)) / errors(posterior)
    assert distances.abs().max(skipna=False) < 1.5
    for criterion in (posterior.loo(*tables), posterior.waic(*tables)):
        assert criterion.elpd == pytest.approx(-fit.aic / 2, rel=0.02)
    assert posterior.predictive_checks(*tables, replicates=5).share_above.between(0, 1).all()
    posterior.save(tmp_path / "posterior.json")
    bounded = jm.load(tmp_path / "posterior.json").predict(
        *select_patients(5), **QUERY, uncertainty=True
    )
    assert ((bounded.lower < predict_risks(name)) & (predict_risks(name) < bounded.upper)).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxjm.FitWarning")
def test_sample_the_random_effects_too():
    posterior = build_model(DEFAULT_MODEL).sample(
        *simulate_tables(), chains=1, draws=100, warmup=100, effects="joint"
    )
    fit = fit_model(DEFAULT_MODEL)
    assert ((estimates(posterior) - estimates(fit)) / errors(fit)).abs().max(skipna=False) < 1.5


@pytest.mark.slow
@on_every_model
def test_the_html_report(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit_model(name).save("fit.json")
    for path, table in zip(("visits.csv", "patients.csv"), select_patients(2), strict=True):
        table.to_csv(path, index=False)
    run("explain fit.json visits.csv patients.csv --landmark 3 --horizons 2 -o report.html")
    assert f"<td>{predict_risks(name)[0]:.4g}</td>" in (tmp_path / "report.html").read_text()
