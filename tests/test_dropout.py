"""The censoring model behind `censoring="model"`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import jaxjm as jm
from benchmarks import cohorts, metrics
from benchmarks.catalogue import CASES
from benchmarks.dropout import HORIZON, LANDMARK, METRICS, QUERY, STANDARD, apply_dropout
from jaxjm.validation import hazard_regression
from jaxjm.validation.features import Features
from jaxjm.validation.hazard_regression import RegressionDesign, RiskSets, fit_hazard_regression
from tests.helpers import build, changed, known_case

NUMBERS = ["estimate", "standard_error"]
OUTCOME_COLUMNS = {"event_time": "time", "status": "status"}


@pytest.fixture(scope="module")
def large_cohort():
    return cohorts.simulate(STANDARD, 20_000, seed=1)


@pytest.fixture(scope="module")
def censored_cohort():
    return apply_dropout("latest_value", *cohorts.simulate(STANDARD, 1000, seed=2))


def evaluate_by_age(predictor, visits, patients, **options):
    """Evaluate risks that depend on age alone, so that markers affect only the weights."""
    risks = patients[["id"]].assign(horizon=HORIZON, risk=patients.age / 200)
    table = predictor.evaluate(visits, patients, risks=risks, **QUERY | options)
    return table.set_index("metric").drop("integrated_brier")


def censor_patients(visits, patients, times):
    patients = patients.assign(
        time=np.minimum(patients.time, times), status=patients.status * (patients.time <= times)
    )
    return visits[visits.t <= visits.id.map(patients.set_index("id").time)], patients


@pytest.mark.parametrize(
    "mechanism", ["landmark_value", "latest_value", "latest_value_and_administrative", "at_visit"]
)
def test_intervals_hold_the_uncensored_metrics(standard, large_cohort, mechanism):
    expected = standard.evaluate(*large_cohort, **QUERY)
    tables = apply_dropout(mechanism, *large_cohort)
    actual = standard.evaluate(*tables, **QUERY)
    assert expected.estimate.between(actual.lower, actual.upper).all()
    assert set(actual.flag) == {""}
    biased = standard.evaluate(*tables, censoring="kaplan-meier", **QUERY)
    assert not expected.estimate.between(biased.lower, biased.upper)[: len(METRICS)].any()


def test_curves_use_the_censoring_model(standard, large_cohort):
    expected, actual = (
        standard.validate(*tables, **QUERY)
        for tables in (large_cohort, apply_dropout("latest_value", *large_cohort))
    )
    for method, argument in ("calibration", 5), ("net_benefit", [0.1, 0.3, 0.5]):
        truth, curve = (getattr(x, method)(argument, level=0.99) for x in (expected, actual))
        assert truth.estimate.between(curve.lower, curve.upper).all()
    roc = actual.roc(5, level=0.99)
    sensitivity = expected.roc(5).sensitivity
    assert sensitivity.between(roc.sensitivity_lower - 1e-9, roc.sensitivity_upper + 1e-9).all()


def test_a_shared_censoring_time_does_not_hide_dropout(standard, large_cohort):
    visits, patients = apply_dropout("latest_value", *large_cohort)
    tables = censor_patients(visits, patients, np.where(patients.id % 2, 2.0, np.inf))
    actual = standard.evaluate(*tables, **QUERY)
    expected = standard.evaluate(*large_cohort, **QUERY).estimate
    assert expected.between(actual.lower, actual.upper).all()


def test_dropout_at_scheduled_visits_has_its_exact_weights():
    """With a binary marker and one visit, weights are the inverse fractions who stay."""
    rng, count = np.random.default_rng(0), 20_000
    is_high = rng.random(count) < 0.4
    has_event, leaves = (rng.random(count) < np.where(is_high, x, 0.1) for x in (0.6, 0.7))
    time = np.where(leaves, 2.0, np.where(has_event, 3.0, 9.0))
    patients = pd.DataFrame({"id": range(count), "age": 50, "time": time, "status": time == 3})
    visits = patients[["id"]].assign(t=2.0, y=1.0 * is_high)
    actual = evaluate_by_age(build(**OUTCOME_COLUMNS), visits, patients)
    incidence = sum(x.mean() * has_event[x & ~leaves].mean() for x in (is_high, ~is_high))
    assert actual.estimate.observed_over_expected == pytest.approx(incidence / 0.25, rel=2e-3)


def test_regression_maximises_the_likelihood_of_tied_rows():
    rng, set_count = np.random.default_rng(0), 4
    patient_indices = np.repeat(np.arange(40), 2)
    changes, exits = np.sort(rng.integers(0, set_count + 1, (2, 40)), 0)
    intervals = np.column_stack([0 * changes, changes, changes, exits]).reshape(-1, 2)
    event_rows = 2 * np.flatnonzero((exits < set_count) & (rng.random(40) < 0.8)) + 1
    constant, varying = rng.normal(size=(1, 40)), rng.normal(size=(2, 80))
    risk_sets = RiskSets(40, set_count, patient_indices, intervals.astype(np.int32), event_rows)
    penalties = np.array([0.5, 1.0, 2.0])
    fit = fit_hazard_regression(
        RegressionDesign(
            risk_sets, Features(constant, penalties[:1]), Features(varying, penalties[1:])
        )
    )
    features = np.vstack([constant[:, patient_indices], varying])

    def compute_loss(parameters):
        hazards = np.exp((parameters[:3] @ features)[:, None] + parameters[3:])
        survived = sum(row[a:b].sum() for row, (a, b) in zip(hazards, intervals, strict=True))
        at_events = np.log(1 - np.exp(-hazards[event_rows, intervals[event_rows, 1]])).sum()
        return survived - at_events + penalties @ parameters[:3] ** 2 / 2

    expected = optimize.minimize(compute_loss, np.zeros(3 + set_count), tol=1e-8).x
    assert_allclose(fit.profile.coefficients, expected[:3], atol=2e-4)
    assert_allclose(np.log(fit.profile.baseline), expected[3:], atol=2e-4)


@pytest.mark.parametrize("mechanism", ["latest_value", "at_visit"])
def test_standard_errors_include_the_fit_of_the_weights(standard, mechanism):
    """They equal the spread of the estimates' changes when each patient is added once more."""
    visits, patients = apply_dropout(mechanism, *cohorts.simulate(STANDARD, 47, seed=3))
    patients = patients[patients.time > LANDMARK]

    def evaluate_copies(ids):
        copies = pd.DataFrame({"original": ids, "id": range(len(ids))})
        tables = [copies.merge(x.rename(columns={"id": "original"})) for x in (visits, patients)]
        risks = copies[["id"]].assign(horizon=HORIZON, risk=tables[1].age / 200)
        return standard.evaluate(*tables, risks=risks, **QUERY)

    ids = np.tile(patients.id, 25)
    baseline = evaluate_copies(ids)
    changes = [evaluate_copies(np.append(ids, x)).estimate - baseline.estimate for x in patients.id]
    assert_allclose(baseline.standard_error, np.std(changes, 0) * len(ids) ** 0.5, rtol=0.06)


@pytest.mark.parametrize("name", ["censored", "competing_and_tied"])
def test_without_features_the_model_is_kaplan_meier(name):
    patients, risks = metrics.cohort(name)
    patients = patients.assign(time=patients.time * 0.93)  # no censoring at a horizon
    actual, expected = (
        metrics.validated(patients, risks, censoring=x).metrics() for x in ("model", "kaplan-meier")
    )
    assert_allclose(actual[NUMBERS], expected[NUMBERS], atol=1e-8)


@pytest.mark.parametrize("end", [np.inf, LANDMARK + HORIZON])
def test_a_window_without_censoring_has_equal_weights(standard, trial, end):
    visits, patients = censor_patients(*trial, np.where(trial[1].id > 2, end, np.inf))
    actual = evaluate_by_age(standard, visits, patients)
    at_risk = patients[patients.time > LANDMARK]
    is_case = (at_risk.time <= LANDMARK + HORIZON) & (at_risk.status == 1)
    assert actual.estimate.brier == pytest.approx(np.mean((is_case - at_risk.age / 200) ** 2))


def test_horizons_before_the_end_of_a_study_are_estimated(standard, censored_cohort):
    tables = censor_patients(*censored_cohort, 3.0)
    actual = standard.evaluate(*tables, landmark=1, horizons=[1, 2, 2.5])
    assert set(actual.flag[actual.horizon == 2.5]) == {"horizon_past_follow_up"}
    expected = standard.evaluate(*censored_cohort, landmark=1, horizons=[1, 2, 2.5])
    assert_allclose(actual[NUMBERS][:16], expected[NUMBERS][:16], atol=1e-8)


@pytest.mark.parametrize("seed", range(12))
def test_light_censoring_approximates_kaplan_meier(standard, trial, seed):
    rng = np.random.default_rng(seed)
    times = np.full(len(trial[1]), np.inf)
    times[rng.choice(len(times), 1 + seed, replace=False)] = rng.integers(2, 4, 1 + seed)
    tables = censor_patients(*trial, times)
    actual, expected = (
        evaluate_by_age(standard, *tables, censoring=x) for x in ("model", "kaplan-meier")
    )
    assert (abs(actual.estimate - expected.estimate) <= 0.25 * expected.standard_error).all()
    assert_allclose(actual.standard_error, expected.standard_error, rtol=0.05)
    assert set(actual.flag) == {""}


def test_weights_do_not_depend_on_units_order_or_other_horizons(standard, censored_cohort):
    visits, patients = censored_cohort
    expected = evaluate_by_age(standard, visits, patients)[NUMBERS]
    shuffled = (x.sample(frac=1, random_state=0) for x in (visits, patients))
    assert_allclose(evaluate_by_age(standard, *shuffled)[NUMBERS], expected, atol=1e-9)
    rescaled = visits.assign(y=2000 + 1000 * visits.y)
    assert_allclose(evaluate_by_age(standard, rescaled, patients)[NUMBERS], expected, atol=1e-9)
    risks = patients[["id"]].assign(horizon=1, risk=patients.age / 200)
    risks = pd.concat([risks, risks.assign(horizon=HORIZON), risks.assign(horizon=6)])
    in_days = standard.evaluate(
        pl.from_pandas(visits.assign(t=365 * visits.t)),
        pl.from_pandas(patients.assign(time=365 * patients.time)),
        risks=risks.assign(horizon=365 * risks.horizon),
        landmark=365 * LANDMARK,
        horizons=[365 * HORIZON, 365, 365 * 6],
    )
    assert_allclose(
        in_days.to_pandas().set_index("metric")[:8].loc[expected.index, NUMBERS], expected
    )


def test_collinear_columns_and_an_extreme_value_change_little(standard, censored_cohort):
    visits, patients = censored_cohort
    expected = evaluate_by_age(standard, visits, patients)
    survivor = patients.id[patients.time > 5].iloc[0]
    extreme = visits.assign(y=visits.y.mask((visits.id == survivor) & (visits.t > 3), 1e12))
    coefficients = {"trt": 0, "age": 0, "I(2 * age)": 0, "site": 0, "value(y)": 1}
    collinear = build(event=" + ".join(coefficients), gamma=coefficients, **OUTCOME_COLUMNS)
    for actual in (
        evaluate_by_age(standard, extreme, patients),
        evaluate_by_age(collinear, visits, patients.assign(site=1)),
    ):
        assert (abs(actual.estimate - expected.estimate) < 0.5 * expected.standard_error).all()


def test_a_group_that_always_drops_out_is_flagged(standard):
    visits, patients = cohorts.simulate(STANDARD, 1000, seed=2)
    is_high = visits[visits.t <= LANDMARK].groupby("id").y.last().to_numpy() > 1.5
    times = np.random.default_rng(0).uniform(1, 2.5, len(patients))
    tables = censor_patients(visits, patients, np.where(is_high, times, np.inf))
    validation = standard.validate(*tables, **QUERY)
    for table in validation.metrics(), validation.roc(3):
        assert table.flag.str.contains("positivity_violation").all()
    assert set(standard.evaluate(*tables, censoring="kaplan-meier", **QUERY).flag) == {""}


def test_truncated_weights_and_unfinished_fits_are_flagged(standard, censored_cohort, monkeypatch):
    visits, patients = censored_cohort
    survivor = patients.id[patients.time > 5].iloc[0]
    extreme = visits.assign(y=visits.y.mask(visits.id == survivor, 50))
    assert "weights_truncated" in evaluate_by_age(standard, extreme, patients).flag.auc
    monkeypatch.setattr(hazard_regression, "NEWTON_TOLERANCE", 0)
    assert evaluate_by_age(standard, visits, patients).flag.auc == "censoring_model_not_converged"


def test_external_risks_need_no_marker_or_covariate(standard, censored_cohort):
    visits, patients = censored_cohort
    age_only = build(event="age + value(y)", gamma={"age": 0, "value(y)": 1}, **OUTCOME_COLUMNS)
    expected = evaluate_by_age(age_only, visits[:0], patients)
    actual = evaluate_by_age(standard, visits[["id", "t"]], patients.drop(columns="trt"))
    assert_allclose(actual[NUMBERS], expected[NUMBERS])
    assert (set(actual.flag), set(expected.flag)) == ({"censoring_model_lacks_columns"}, {""})
    incomplete = patients.assign(trt=patients.trt.mask(patients.id % 10 == 0))
    actual, expected = (evaluate_by_age(standard, visits, x) for x in (incomplete, patients))
    assert (abs(actual.estimate - expected.estimate) < 0.3 * expected.standard_error).all()


def test_only_values_within_the_window_are_read(standard, censored_cohort):
    visits, patients = censored_cohort
    late = visits.assign(y=visits.y.mask(visits.t > LANDMARK + HORIZON + 1e-4, np.inf))
    expected = standard.evaluate(visits, patients, **QUERY)
    pd.testing.assert_frame_equal(standard.evaluate(late, patients, **QUERY), expected)
    inside = visits.assign(y=visits.y.mask(visits.t > 3, np.inf))
    with pytest.raises(jm.DataError, match=r"'y'.*not finite.*censoring='kaplan-meier'"):
        standard.evaluate(inside, patients, **QUERY)
    assert standard.evaluate(inside, patients, censoring="kaplan-meier", **QUERY).estimate.all()


def test_long_tables_and_unmeasured_patients(censored_cohort):
    visits, patients = censored_cohort
    visits = visits[visits.id % 5 > 0]
    wide = build(**OUTCOME_COLUMNS)
    long = changed(wide.model, long=jm.Long("test", "result")).with_parameters(wide.parameters)
    stacked = visits.rename(columns={"y": "result"}).assign(test="y")
    expected = evaluate_by_age(wide, visits, patients)
    assert expected.estimate.notna().all()
    pd.testing.assert_frame_equal(evaluate_by_age(long, stacked, patients), expected)


def test_a_time_varying_covariate_is_weighted_as_a_marker_is(large_cohort):
    visits, patients = apply_dropout("latest_value", *large_cohort)
    coefficients = {"dose": 0, "value(y)": 1}
    predictor = build(
        event="dose + value(y)", gamma=coefficients, time_varying=["dose"], **OUTCOME_COLUMNS
    )
    actual = evaluate_by_age(predictor, visits.assign(dose=visits.y, y=np.nan), patients)
    expected = evaluate_by_age(predictor, visits.assign(dose=0), large_cohort[1])
    assert expected.estimate.between(actual.lower, actual.upper).all()


def test_every_kind_of_model_agrees_under_independent_censoring(case_name):
    visits, patients = CASES[case_name].simulate(400)
    predictor = known_case(case_name)
    risks = pd.concat(
        patients[["id"]].assign(horizon=3, event=name, risk=0.05 + patients.index % 10 / 20)
        for name in predictor.model.events
    )
    actual, expected = (
        predictor.evaluate(visits, patients, landmark=3, horizons=3, risks=risks, censoring=x)
        for x in ("model", "kaplan-meier")
    )
    assert (actual.estimate != expected.estimate).any() and (actual.flag == expected.flag).all()
    assert (abs(actual.estimate - expected.estimate) <= 0.6 * expected.standard_error).all()


def test_paired_differences_share_one_set_of_weights(standard, censored_cohort):
    visits, patients = censored_cohort
    options = QUERY | {"risks": standard.predict(visits, patients, **QUERY)}
    validation = standard.validate(visits, patients, **options)
    without_markers = standard.validate(visits[:0], patients, **options)
    assert_allclose(validation.metrics(minus=without_markers)[NUMBERS], 0, atol=1e-12)
    kaplan_meier = standard.validate(visits, patients, censoring="kaplan-meier", **options)
    with pytest.raises(jm.ArgumentError, match="minus has censoring='kaplan-meier'"):
        validation.metrics(minus=kaplan_meier)


def test_cross_validation_takes_the_censoring_method(standard, censored_cohort, monkeypatch):
    monkeypatch.setattr(jm.JointModel, "fit", lambda *tables, **options: standard)
    for censoring in ("model", "kaplan-meier"):
        actual = standard.model.cross_validate(*censored_cohort, censoring=censoring, **QUERY)
        expected = standard.evaluate(*censored_cohort, censoring=censoring, **QUERY)
        assert_allclose(actual.metrics()[NUMBERS], expected[NUMBERS], atol=1e-8)
    with pytest.raises(jm.ArgumentError, match="censoring must be one of 'model', 'kaplan-meier'"):
        standard.model.cross_validate(*censored_cohort, censoring="km", **QUERY)
