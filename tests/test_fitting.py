"""What a fit gives, and that it depends on neither order nor units."""

from dataclasses import replace

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxjm as jm
from benchmarks import cohorts
from tests.brute_force import powers, whole_records
from tests.helpers import assert_same_fit, compilations, errors, estimates, risks

STANDARD, MODEL = cohorts.SCENARIOS["standard"], cohorts.model()
ALPHA = "death: value(y)"


def test_the_optimum_is_that_of_brute_force_on_sparse_records():
    tables = cohorts.simulate(cohorts.SCENARIOS["sparse"], 120, seed=4)
    fit = MODEL.fit(*tables)

    def brute_force(step):
        given = fit.parameters
        given["events"]["death"]["coefficients"]["value(y)"] += step
        return whole_records(given, *tables, grid=151)[0].sum()

    variance = 1 / np.linalg.inv(fit.covariance)[-3, -3]  # of the association, given the rest
    below, at, above = map(brute_force, np.array([-0.1, 0, 0.1]) * np.sqrt(variance))
    assert fit.log_likelihood == pytest.approx(at, abs=0.003)
    assert (above - below) / 0.2 == pytest.approx(0, abs=0.01)
    assert (2 * at - above - below) / 0.01 == pytest.approx(1, abs=0.01)


def test_without_association_it_is_a_mixed_model_and_a_weibull_fit(trial):
    visits, patients = trial
    visits = visits[visits.t == 0].assign(pair=0)
    rng = np.random.default_rng(0)
    visits = pd.concat([visits, visits.assign(y=visits.y + rng.normal(0, 0.5, len(visits)))])
    fit = cohorts.model(marker="y ~ 1", random="1", event="1").fit(visits, patients)
    by_patient = visits.groupby("id").y
    within, between = by_patient.var().mean(), by_patient.mean().var(ddof=0)
    times = stats.CensoredData.right_censored(patients.time, patients.status == 0)
    shape, _, scale = stats.weibull_min.fit(times, floc=0)
    expected = [visits.y.mean(), within**0.5, between - within / 2, -shape * np.log(scale), shape]
    assert_allclose((estimates(fit) - expected) / errors(fit), 0, atol=0.005)
    assert errors(fit).iloc[0] == pytest.approx(np.sqrt(between / 400), rel=1e-3)


def test_order_and_kind_of_table_do_not_matter(trial, fitted):
    visits, patients = (table.sample(frac=1, random_state=k) for k, table in enumerate(trial))
    for tables in (
        (visits, patients),
        (pl.from_pandas(visits), pl.from_pandas(patients)),
        (pa.table(visits.merge(patients)),),
    ):
        fit = MODEL.fit(*tables)
        assert_same_fit(fit, fitted, within=1e-6)
        assert fit.estimation.sizes == fitted.estimation.sizes
        assert type(fit.random_effects(*tables)) is type(tables[0])
    assert_allclose(risks(fit, *trial), risks(fitted, *trial), atol=1e-8)


@pytest.mark.parametrize("baseline", [jm.Weibull(), jm.Spline()], ids=str)
@pytest.mark.parametrize("unit", [1e-3, 365.25, 365.25 * 86_400])
def test_units_do_not_matter(trial, baseline, unit):
    model, (visits, patients) = cohorts.model(baseline), trial
    scaled = (
        visits.assign(t=visits.t * unit, y=visits.y * 1000 + 5e4),
        patients.assign(time=patients.time * unit, age=patients.age + 1950),
    )
    found = risks(model.fit(*scaled), *scaled, landmark=5 * unit, horizons=[unit, 5 * unit])
    assert_allclose(found, risks(model.fit(*trial), *trial, horizons=[1, 5]), atol=2e-5)


def test_patients_with_no_visit_or_one_at_entry_stay_in(trial):
    visits, patients = trial[0].query("id >= 30 or (id >= 15 and t == 0)"), trial[1][:100].copy()
    visits = visits[visits.id < 100]
    patients.loc[0, ["time", "status"]] = 0
    fit = MODEL.fit(visits, patients)
    assert fit.estimation.sizes.patients == 100
    truth = whole_records(fit.parameters, visits, patients, grid=121)[0].sum()
    assert fit.log_likelihood == pytest.approx(truth, abs=0.002)
    assert np.isfinite(risks(fit, visits, patients, landmark=0)).all()


@pytest.mark.parametrize(
    ("random", "power", "variances"), [("1", 0, (1, 0)), ("0 + t", 1, (0, 0.05))]
)
def test_an_intercept_or_a_slope_alone(random, power, variances):
    tables = cohorts.simulate(replace(STANDARD, D=np.diag(variances)), 300)
    fit = cohorts.model(random=random).fit(*tables)
    truth = [*STANDARD.beta, 0.35, sum(variances), *STANDARD.gamma, 1.25, -7.5, 1.1]
    assert_allclose((estimates(fit) - truth) / errors(fit), 0, atol=3.5)
    brute_force = whole_records(fit.parameters, *tables, z=powers(power))[0].sum()
    assert fit.log_likelihood == pytest.approx(brute_force, abs=0.002)


def test_discrete_effects_are_recovered(trial):
    given, model = cohorts.parameters(STANDARD), cohorts.model(random_effects=jm.Discrete(3))
    states, masses = [[-1.0, 0.1], [0.0, -0.12], [1.5, 0.15]], [0.3, 0.5, 0.2]
    known = model.with_parameters(given | {"random_effects": {"states": states, "masses": masses}})
    fit = model.fit(*known.simulate(trial[1], follow_up=10, visit_gap=1))
    found = fit.parameters["random_effects"]
    order = np.argsort(found["states"], axis=0)[:, 0]
    assert_allclose(np.array(found["states"])[order], states, atol=0.15)
    assert_allclose(np.array(found["masses"])[order], masses, atol=0.07)
    assert abs(estimates(fit)[ALPHA] - 1.25) < 3.5 * errors(fit)[ALPHA]


def test_whole_weights_count_patients(trial):
    visits, patients = trial
    patients = patients.assign(w=np.arange(400) % 3)
    copies = [t[t.id.isin(patients.id[patients.w == 2])].assign(id=lambda t: -t.id) for t in trial]
    kept = [t[t.id.isin(patients.id[patients.w > 0])] for t in trial]
    expected = MODEL.fit(*map(pd.concat, zip(kept, copies, strict=True)))
    fit = MODEL.fit(visits, patients, weights="w")
    assert_same_fit(fit, expected)
    assert (fit.aic, fit.bic) == pytest.approx((expected.aic, expected.bic), abs=1e-4)


def test_the_sandwich_matches_its_closed_form_under_sampling_weights(trial):
    """With a constant hazard and no covariate, the rate is a ratio of two weighted sums."""
    visits, patients = trial[0], trial[1].assign(w=np.random.default_rng(0).gamma(2, 50, 400))
    model = cohorts.model(jm.PiecewiseConstant([]), marker="y ~ 1", random="1", event="1")
    for weights in (None, "w"):
        w = patients.w if weights else np.ones(400)
        rate = w @ patients.status / (w @ patients.time)
        error = np.linalg.norm(w * (patients.status - rate * patients.time)) / (w @ patients.status)
        fit = model.fit(visits, patients, weights=weights, robust=None if weights else True)
        assert estimates(fit).iloc[-1] == pytest.approx(np.log(rate), abs=1e-4)
        assert errors(fit).iloc[-1] == pytest.approx(error, rel=1e-3)
    assert np.isnan(fit.aic)
    assert "Sandwich" in str(fit.summary())


def test_a_prior_gives_the_posterior_mode(trial, fitted):
    model = cohorts.model(jm.PiecewiseConstant([]), marker="y ~ 1", random="1", event="1")
    events, exposure = trial[1].status.sum(), trial[1].time.sum()
    mode = optimize.brentq(lambda x: events - exposure * np.exp(x) - (x + 2) / 0.1**2, -5, 0)
    prior = {"events": {"death": {"baseline": {"log_rates": dist.Normal(-2, 0.1)}}}}
    fit = model.fit(*trial, priors=prior)
    assert estimates(fit).iloc[-1] == pytest.approx(mode, abs=1e-4)
    assert errors(fit).iloc[-1] == pytest.approx((exposure * np.exp(mode) + 100) ** -0.5, rel=1e-3)
    shrunk = MODEL.fit(*trial, priors={"events": {"death": {"coefficients": dist.Normal(0, 1e-3)}}})
    assert 0 < estimates(shrunk)[ALPHA] < 0.01
    assert shrunk.log_likelihood < fitted.log_likelihood - 50


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"event": {}}, "unknown 'event'. Did you mean 'events'"),
        ({"markers": {"y": {"sigma": 1.0}}}, "log_prob"),
        ({"markers": {"y": {"sigma": dist.HalfNormal}}}, "must be an object"),
        ({"markers": {"y": {"coefficients": dist.HalfNormal()}}}, "rules out values"),
        ({"random_effects": {"covariance": dist.HalfNormal()}}, r"shape \(\)"),
    ],
)
def test_bad_priors(trial, priors, message):
    with pytest.raises(jm.ArgumentError, match=message):
        MODEL.fit(*trial, priors=priors)


def test_the_spline_follows_a_hump_and_stays_straight_without_one():
    given, patients = cohorts.parameters(STANDARD), cohorts.simulate(STANDARD, 3000)[1]
    model, times = cohorts.model(jm.Spline()), np.linspace(0.5, 9, 9)
    for coefficients, edf in (([-8, -6, -5.5, -8, -8], (14, 19)), ([-7] * 5, (11.99, 13.5))):
        given["events"]["death"]["baseline"] = {"coefficients": coefficients, "knots": [0, 4, 10]}
        known = model.with_parameters(given)
        fit = model.fit(*known.simulate(patients, follow_up=10, visit_gap=1))
        shapes = [m.kernel_model.events[0].baseline for m in (known, fit)]
        truth, found = (np.asarray(jax.jit(lambda b: b.log_hazard(times))(b)) for b in shapes)
        assert_allclose(found - found.mean(), truth - truth.mean(), atol=0.2)
        assert edf[0] < fit.estimation.degrees_of_freedom < edf[1]


def test_past_the_follow_up_the_spline_is_level_and_the_row_is_flagged(trial, fitted):
    fit = cohorts.model(jm.Spline(), random="1", event="1").fit(*trial)
    end, patients = trial[1].time.max(), trial[1][["id", "trt", "age"]]
    rate = np.exp(fit.parameters["events"]["death"]["baseline"]["coefficients"][-1])
    found = risks(fit, trial[0], patients, landmark=end, horizons=[1, 20])
    assert_allclose(found[0], -np.expm1(-rate * np.array([1, 20])), rtol=1e-8)
    for model in (fit, fitted):
        rows = model.predict(trial[0], patients, landmark=5, times=[end, end + 0.01])
        assert rows.flag.tolist() == ["", "extrapolated"] * 400
        assert rows.risk.notna().all()


def test_the_summary(fitted):
    summary, z = fitted.summary(level=0.9), stats.norm.ppf(0.95)
    row, estimate = summary.table.loc["death: trt"], estimates(fitted)["death: trt"]
    error = fitted.standard_errors["events"]["death"]["coefficients"]["trt"]
    assert estimate == fitted.parameters["events"]["death"]["coefficients"]["trt"]
    assert error**2 == pytest.approx(fitted.covariance.loc["death: trt", "death: trt"])
    ratios = row[["hazard_ratio_lower", "hazard_ratio", "hazard_ratio_upper"]].astype(float)
    assert_allclose(ratios, np.exp(estimate + z * error * np.array([-1, 0, 1])))
    assert row.p_value == pytest.approx(2 * stats.norm.sf(abs(estimate) / error))
    assert fitted.aic == pytest.approx(24 - 2 * fitted.log_likelihood)
    assert fitted.bic == pytest.approx(12 * np.log(400) - 2 * fitted.log_likelihood)
    assert f"{np.exp(estimate):.4g}" in str(summary)
    assert max(map(len, str(summary).splitlines())) <= 100
    assert jax.tree.structure(fitted.standard_errors) == jax.tree.structure(fitted.parameters)


def test_labels_stay_text_in_a_notebook(trial):
    patients = trial[1].assign(trt=trial[1].trt.map({0: "<a>", 1: "<script>"}))
    with pytest.warns(jm.FitWarning):
        fit = MODEL.fit(trial[0], patients.assign(age=trial[1].trt))
    page = fit.summary()._repr_html_()
    assert "<script>" not in page
    assert page.count("&lt;script&gt;") >= 3


def test_the_likelihood_ratio_test(trial, fitted):
    smaller = cohorts.model(event="age + value(y)").fit(*trial)
    statistic = 2 * (fitted.log_likelihood - smaller.log_likelihood)
    expected = (statistic, 1, stats.chi2.sf(statistic, 1))
    assert jm.likelihood_ratio_test(fitted, smaller) == pytest.approx(expected)
    assert statistic == pytest.approx((estimates(fitted) / errors(fitted))["death: trt"] ** 2, 0.02)
    tables = cohorts.simulate(replace(STANDARD, D=np.diag([1, 1e-4])), 300, seed=1)
    test = jm.likelihood_ratio_test(cohorts.model(random="1").fit(*tables), MODEL.fit(*tables))
    assert test.p_value == pytest.approx(stats.chi2.sf(test.statistic, [1, 2]).mean())
    with pytest.raises(jm.ArgumentError, match="same tables"):
        jm.likelihood_ratio_test(smaller, MODEL.fit(*tables))
    moved = trial[0].assign(t=trial[0].t * 0.99)
    with pytest.raises(jm.ArgumentError, match="same tables"):
        jm.likelihood_ratio_test(smaller, MODEL.fit(moved, trial[1]))
    with pytest.raises(jm.ArgumentError, match="only the smaller has 'other in hazard"):
        other = cohorts.model(event="other + value(y)")
        jm.likelihood_ratio_test(fitted, other.fit(trial[0], trial[1].assign(other=trial[1].id)))


def test_the_test_under_a_spline_is_close_to_walds(trial):
    larger, smaller = (
        cohorts.model(jm.Spline(), event=event).fit(*trial)
        for event in ("trt + age + value(y)", "trt + value(y)")
    )
    test, wald = jm.likelihood_ratio_test(smaller, larger), estimates(larger) / errors(larger)
    assert test[:2] == pytest.approx((wald["death: age"] ** 2, 1), rel=0.1)


def test_a_new_cohort_compiles_nothing_and_shows_progress(fitted, capsys):
    with compilations() as compiled:
        MODEL.fit(*cohorts.simulate(STANDARD, 5000), progress=True)
        MODEL.fit(*cohorts.simulate(cohorts.SCENARIOS["sparse"], 300, seed=1), progress=False)
    assert not compiled
    assert "5000/5000" in capsys.readouterr().err
    assert not jax.config.jax_enable_x64
