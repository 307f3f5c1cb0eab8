"""A hazard's start time, and the marginal and conditional forms of delayed entry."""

from copy import deepcopy
from dataclasses import replace
from functools import cache

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.integrate import quad

import jaxjm as jm
from benchmarks import catalogue
from benchmarks.catalogue import CASES, set_start_time
from jaxjm import kernels
from jaxjm.design.naming import entries
from jaxjm.design.records import code_study
from jaxjm.fitting.studies import Studies
from jaxjm.fitting.truncation import compute_entry_probabilities, diagnose_truncation
from tests.conftest import trial_files
from tests.helpers import (
    CALL,
    SAVED,
    assert_same_fit,
    build,
    changed,
    errors,
    estimates,
    known_case,
    risks,
    scored,
    slow,
)

MARGINAL, CONDITIONAL = "late_start", "conditional_truncation"
on_both_truncations = pytest.mark.parametrize("name", [slow(MARGINAL), CONDITIONAL])


def delay_case(name, truncation, start_times):
    """Return a case of the catalogue with those start times, and entries from 3 to 4.5."""
    parameters = deepcopy(CASES[name].parameters)
    hazards = parameters["events"] | parameters.get("recurrent", {})
    for hazard, start_time in zip(hazards.values(), start_times, strict=True):
        hazard["start_time"] = start_time
    entry_range = {"earliest_entry": 3.0, "latest_entry": 4.5}
    return replace(CASES[name], parameters=parameters, truncation=truncation, **entry_range)


@cache
def fit_case(name):
    return CASES[name].model.fit(*CASES[name].simulate(500))


def shift_times(tables, offset):
    visits, patients = tables
    shifted = patients.assign(time=patients.time + offset, entry=patients.entry + offset)
    return visits.assign(t=visits.t + offset), shifted


def replace_baseline(model, baseline):
    return changed(model, events={"death": jm.Event(model.events["death"].formula, baseline)})


def assert_matches_brute_force(case, patient_count):
    """Compare risks, and log-likelihoods and one directional derivative of them."""
    predictor = case.model.with_parameters(case.parameters, data=case.simulate(100))
    tables = case.at_risk(patient_count)
    expected = case.true_risk(*tables).reshape(-1, 3)
    assert_allclose(risks(predictor, *tables), expected, atol=1e-4)

    def perturb_parameters(step):
        parameters = deepcopy(case.parameters)
        parameters["markers"]["y"]["coefficients"]["t"] += step / 10
        parameters["events"]["death"]["coefficients"]["trt"] += step
        return parameters

    tables = case.simulate(patient_count)
    before, after = (
        replace(case, parameters=perturb_parameters(step)).true_log_likelihood(*tables)
        for step in (-0.001, 0.001)
    )
    with jax.enable_x64(True):
        values, scores = scored(predictor, tables, rung=4)
        origin, moved = (
            predictor.with_parameters(perturb_parameters(x)).kernel_model for x in (0, 1)
        )
        derivatives = (ravel_pytree(moved)[0] - ravel_pytree(origin)[0]) @ scores
    assert_allclose(values, (after + before) / 2, atol=2e-4)
    assert_allclose(derivatives, (after - before) / 0.002, atol=1e-3)


# Against brute force


@on_both_truncations
def test_risks_and_likelihoods_match_brute_force(name):
    assert_matches_brute_force(CASES[name], 4)


@pytest.mark.slow
@pytest.mark.parametrize("truncation", ["marginal", "conditional"])
@pytest.mark.parametrize(
    ("name", "start_times"),
    [
        ("combined_associations", [2.7]),  # after a cut and the lag
        ("strata", [3.4]),
        ("combined_events", [1.0, 3.5, 5.7, 2.0]),
    ],
)
def test_every_kind_of_hazard_honours_its_start_time(name, start_times, truncation):
    assert_matches_brute_force(replace(delay_case(name, truncation, start_times), dates=False), 3)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [0.3, 4.5, 15])
@pytest.mark.parametrize("event", ["value(y)", "I(value(y) * 1)"], ids=["curve", "panels"])
def test_the_time_integral_is_accurate_from_age_65(event, shape, x64):
    intercept = -shape * np.log(85)
    predictor = build(
        event=event,
        beta={"Intercept": -16, "t": 0.2},
        gamma={event: 1.0},
        rates={"intercept": intercept, "shape": shape},
    )
    parameters = predictor.parameters
    parameters["events"] = set_start_time(parameters["events"], 65)
    model, times = predictor.with_parameters(parameters).kernel_model, [0, 64, 65, 65.01, 80, 105]

    def compute_hazard(time):
        return shape * time ** (shape - 1) * np.exp(intercept - 16 + 0.2 * time)

    expected = [-quad(compute_hazard, 65, max(time, 65))[0] for time in times]
    assert_allclose(kernels.log_survival(model, np.zeros(2), np.zeros(0), times), expected, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["gauss-hermite", "laplace", "quasi-monte-carlo", "nuts"])
def test_fixed_rules_start_at_each_entry(method):
    case, tables = CASES[CONDITIONAL], CASES[CONDITIONAL].at_risk(4)
    actual = risks(known_case(CONDITIONAL), *tables, method=method)
    assert_allclose(
        actual, case.true_risk(*tables)[:, 0], atol=0.02 if method != "gauss-hermite" else 2e-3
    )


@pytest.mark.slow
def test_the_public_kernels_start_at_each_entry(x64):
    case, predictor = CASES[CONDITIONAL], known_case(CONDITIONAL)
    tables, model = case.at_risk(4), predictor.kernel_model
    arrays, expected = predictor.arrays(*tables), case.true_risk(*tables)
    risk = kernels.risk(model, arrays, 5, case.horizons, kernels.GaussHermite(40))
    assert_allclose(risk.value, expected, atol=1e-4)
    assert_allclose(jm.score(model, arrays, **CALL).risk, expected, atol=1e-4)
    means = case.true_effects(*tables, landmark=5)[0]
    assert_allclose(kernels.posterior(model, arrays, 5).mean, means, atol=1e-3)
    with pytest.raises(jm.ArgumentError, match="entry is None"):
        jm.score(model, replace(arrays, entry=None), **CALL)
    with pytest.raises(jm.ArgumentError, match="entry is None"):
        kernels.log_survival(model, np.zeros(2), arrays.covariates, 5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [MARGINAL, CONDITIONAL])
def test_an_explanation_counts_survival_from_the_start(name):
    case, (visits, patients) = CASES[name], CASES[name].at_risk(4)
    patients = patients.assign(age=60.0, trt=0)  # so that only entry tells them apart
    evidence = known_case(name).explain(visits, patients, **CALL).evidence
    at_landmark = replace(case, truncation="conditional"), patients.assign(entry=5.0)
    expected = {
        "survival_only": case.true_risk(visits[:0], patients),
        "markers_only": at_landmark[0].true_risk(visits, at_landmark[1]),
        "population": at_landmark[0].true_risk(visits[:0], at_landmark[1]),
    }
    for column, values in expected.items():
        assert_allclose(evidence[column], values.ravel(), atol=2e-4)


@pytest.mark.slow
def test_an_explanation_without_recurrences_keeps_survival_from_entry():
    case = delay_case("readmissions_frailty", "conditional", [3.0, 3.0])
    visits, patients = case.at_risk(2)
    evidence = (
        case.model.with_parameters(case.parameters).explain(visits, patients, **CALL).evidence
    )
    parameters = {key: value for key, value in case.parameters.items() if key != "recurrent"}
    parameters["random_effects"] = {"covariance": catalogue.D}
    expected = replace(case, parameters=parameters).true_risk(visits[:0], patients)
    assert_allclose(evidence.survival_only, expected.ravel(), atol=2e-4)


# Fitting, sampling and simulation


@on_both_truncations
def test_a_fit_starts_at_the_earliest_entry_and_recovers_the_truth(name, tmp_path):
    fit, truth = fit_case(name), known_case(name)
    assert not fit.troubles
    assert fit.parameters["events"]["death"]["start_time"] == 2
    assert fit.standard_errors["events"]["death"]["start_time"] == 0
    assert not estimates(fit).index.str.contains("start_time").any()
    expected = [entry.value for entry in entries(truth.design, truth.parameters)]
    assert ((estimates(fit) - expected) / errors(fit)).abs().max(skipna=False) < 3.5
    fit.save(tmp_path / "fit.json")
    loaded = jm.load(tmp_path / "fit.json")
    assert (loaded.model, loaded.parameters) == (fit.model, fit.parameters)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "strata"), [(MARGINAL, None), (CONDITIONAL, None), (MARGINAL, "sex")]
)
def test_a_spline_fit_does_not_depend_on_the_origin_of_time(name, strata):
    markers = {"y": jm.Marker("y ~ t", "1 + t")}
    events = {"death": jm.Event("age + value(y)", jm.Spline(), strata=strata)}
    model = changed(CASES[name].model, markers=markers, events=events)
    tables = CASES[name].simulate(300)
    fit, shifted_fit = model.fit(*tables), model.fit(*shift_times(tables, 63))
    assert shifted_fit.parameters["events"]["death"]["start_time"] == 65
    assert shifted_fit.log_likelihood == pytest.approx(fit.log_likelihood, abs=0.005)
    assert_allclose(
        risks(shifted_fit, *shift_times(tables, 63), landmark=68), risks(fit, *tables), atol=5e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("priors", [None, {"baseline": {"log_rates": dist.Normal(-5, 0.5)}}])
def test_cuts_before_the_start_time_change_nothing(priors):
    tables, priors = CASES[CONDITIONAL].simulate(300), priors and {"events": {"death": priors}}
    fit, expected = (
        replace_baseline(CASES[CONDITIONAL].model, jm.PiecewiseConstant(cuts)).fit(
            *tables, priors=priors
        )
        for cuts in ([1, 2, 6], [6])
    )
    assert not fit.troubles
    assert fit.aic == pytest.approx(expected.aic, abs=0.01)
    rates = [x.parameters["events"]["death"]["baseline"]["log_rates"] for x in (fit, expected)]
    assert_allclose(rates[0], np.repeat(rates[1], [3, 1]), atol=0.005)
    bounds = [x.predict(*tables, **CALL, uncertainty=True).upper for x in (fit, expected)]
    assert_allclose(*bounds, atol=0.02)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxjm.FitWarning")
@pytest.mark.parametrize("name", [MARGINAL, CONDITIONAL])
def test_a_posterior_is_near_the_fit(name):
    tables = CASES[name].simulate(200)
    model = replace_baseline(CASES[name].model, jm.PiecewiseConstant([1, 6]))
    fit, posterior = model.fit(*tables), model.sample(*tables, chains=1, draws=150, warmup=75)
    assert posterior.draw(0).parameters["events"]["death"]["start_time"] == 2
    assert ((estimates(posterior) - estimates(fit)) / errors(fit)).abs().max(skipna=False) < 1
    assert posterior.predictive_checks(*tables, replicates=20).share_above.mean() == pytest.approx(
        0.5, abs=0.3
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [MARGINAL, CONDITIONAL])
def test_the_likelihood_function_takes_the_start_time(name, x64):
    case, tables = CASES[name], CASES[name].simulate(5)
    likelihood, parameters = case.model.log_likelihood(*tables), deepcopy(case.parameters)
    value, gradient = jax.value_and_grad(likelihood)(parameters)
    assert value == pytest.approx(case.true_log_likelihood(*tables).sum(), abs=1e-3)
    assert gradient["events"]["death"]["start_time"] == 0
    parameters["events"]["death"]["start_time"] = 100.0
    assert likelihood(parameters) == -np.inf
    del parameters["events"]["death"]["start_time"]
    expected = replace(case, parameters=parameters).true_log_likelihood(*tables).sum()
    assert likelihood(parameters) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", [MARGINAL, CONDITIONAL])
def test_simulated_event_times_match_brute_force(name):
    case = CASES[name]
    for entry in (0.5, 2.0, 5.0):
        patient = case.simulate(1)[1].assign(entry=entry, age=75.0)
        covariates = patient[["trt", "age", "entry"]].iloc[[0] * 4000]
        visits, patients = known_case(name).simulate(covariates, follow_up=6, visit_gap=10)
        assert patients.time.min() > max(entry, 2)
        expected = case.true_risk(visits[:0], patient, entry, [2, 4, 6]).ravel()
        counts = [(patients.status * (patients.time <= entry + x)).sum() for x in (2, 4, 6)]
        for count, risk in zip(counts, expected, strict=True):
            assert stats.binomtest(int(count), 4000, risk).pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", [MARGINAL, CONDITIONAL])
def test_the_true_model_passes_its_checks(name):
    assert not known_case(name).check(*CASES[name].simulate(500)).tests.fires.any()


@pytest.mark.slow
def test_cross_validation_scores_the_earliest_entrant():
    visits, patients = CASES[CONDITIONAL].simulate(300)
    patients = patients.assign(entry=patients.entry.mask(patients.id == patients.id.iloc[0], 1.9))
    validation = CASES[CONDITIONAL].model.cross_validate(
        visits, patients, landmark="entry", horizons=[3], folds=2
    )
    ratio = validation.metrics().set_index("metric").estimate["observed_over_expected"]
    assert ratio == pytest.approx(1, abs=0.25)


# The diagnostic for marginal truncation


@pytest.mark.slow
def test_entry_probabilities_agree_under_heavy_selection():
    case = replace(CASES[MARGINAL], latest_entry=15.0)
    predictor, tables = known_case(MARGINAL), case.simulate(400)
    studies = Studies.of(code_study(predictor.design, *tables))
    fitted, observed = compute_entry_probabilities(predictor.kernel_model, studies)
    assert fitted == pytest.approx(observed, rel=0.15)
    assert observed < 0.75
    assert not diagnose_truncation(predictor.kernel_model, studies)


@pytest.mark.slow
def test_entry_probabilities_match_a_hand_calculation():
    """Events at 2 and 4 have risk sets of weight 3 and 4. The model's hazard is 1 from time 1."""
    patients = pd.DataFrame(
        {"id": range(4), "entry": [1, 1, 2, 5], "time": [2, 4, 6, 7], "status": [1, 1, 0, 0]}
    ).assign(weight=[1, 2, 2, 5])
    options = {"event_time": "time", "status": "status", "entry": "entry"}
    predictor = build(gamma={"value(y)": 0}, rates={"intercept": 0, "shape": 1}, **options)
    parameters = predictor.parameters
    predictor = predictor.with_parameters(
        parameters | {"events": set_start_time(parameters["events"], 1)}
    )
    visits = patients[["id"]].assign(t=patients.entry, y=0.0)
    studies = Studies.of(code_study(predictor.design, visits, patients, "weight"))
    expected = (
        np.exp(-np.array([[0, 0, 1, 4], [0, 0, 1 / 3, 1 / 3 + 2 / 4]])) @ patients.weight / 10
    )
    assert_allclose(compute_entry_probabilities(predictor.kernel_model, studies), expected, 1e-6)


@pytest.mark.slow
def test_pbc_on_the_age_scale_needs_conditional_truncation(pbc):
    visits, patients = pbc
    visits = visits.assign(year=visits.year + visits.id.map(patients.set_index("id").age))
    tables = visits, patients.assign(years=patients.age + patients.years, start=patients.age)
    model = jm.JointModel(
        {"bili": jm.Marker("log(serBilir) ~ year", "1 + year")},
        {"death": jm.Event("sex + value(bili)", jm.Weibull())},
        time="year",
        event_time="years",
        status="status2",
        entry="start",
    )
    with pytest.warns(jm.FitWarning, match='truncation="conditional"'):
        marginal = model.fit(*tables)
    assert [trouble.kind for trouble in marginal.troubles] == ["truncation"]
    conditional = changed(model, truncation="conditional").fit(*tables)
    assert not conditional.troubles
    assert estimates(conditional)["death: value(bili)"] == pytest.approx(1.295, abs=0.002)
    assert conditional.log_likelihood == pytest.approx(-2134.32, abs=0.01)
    with pytest.raises(jm.ArgumentError, match=r"not nested.*truncation"):
        jm.likelihood_ratio_test(marginal, conditional)


@pytest.mark.slow
def test_paquid_fits_on_the_age_scale():
    visits, patients = map(pd.read_csv, trial_files("paquid"))
    model = jm.JointModel(
        {"ist": jm.Marker("IST ~ age + CEP + male", "1 + age")},
        {"dementia": jm.Event("CEP + male + value(ist)")},
        time="age",
        event_time="agedem",
        status="dem",
        entry="age_init",
    )
    fit = model.fit(visits, patients, drop_late_visits=True)
    assert not fit.troubles
    assert estimates(fit)["ist: age"] == pytest.approx(-0.423, abs=0.001)
    young = fit.predict(visits, patients.drop(columns="age_init"), landmark=10, horizons=[5])
    assert set(young.flag) == {"landmark_before_entry"}


@pytest.mark.slow
def test_a_partitioned_fit_starts_at_the_earliest_entry_of_all_partitions():
    dd = pytest.importorskip("dask.dataframe")
    visits, patients = CASES[MARGINAL].simulate(200)
    patients = patients.assign(entry=patients.entry.mask(patients.id == patients.id.iloc[-1], 1.5))
    frames = (dd.from_pandas(table, npartitions=3) for table in (visits, patients))
    fit = CASES[MARGINAL].model.fit(*frames)
    assert fit.parameters["events"]["death"]["start_time"] == 1.5
    assert_same_fit(fit, CASES[MARGINAL].model.fit(visits, patients))


# Parameters, flags and errors


def test_the_start_time_defaults_to_zero():
    assert "start_time" not in build().parameters["events"]["death"]
    assert build(entry="entry").parameters["events"]["death"]["start_time"] == 0
    saved = jm.load(SAVED / "version_3" / "fit.json")
    assert (saved.parameters["events"]["death"]["start_time"], saved.model.truncation) == (
        0,
        "marginal",
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"start_time": -1}, "'start_time'\\] must be 0 or more"),
        ({"start_time": np.nan}, "'start_time'\\] must be finite"),
        ({"start_time": [65, 66]}, "'start_time'\\] must be one number"),
        ({"start_time": 60}, "the first from 0 to the hazard's 'start_time', 60"),
        ({}, "the first 0 unless the hazard has a later 'start_time'"),
    ],
)
def test_an_invalid_start_time_raises(changes, message):
    baseline = {"knots": [0, 100], "coefficients": [-3] * 4}
    predictor = build(baseline=jm.Spline(), rates=baseline)
    parameters = predictor.parameters
    parameters["events"]["death"] |= changes | {"baseline": baseline | {"knots": [65, 100]}}
    with pytest.raises(jm.ModelError, match=message):
        predictor.with_parameters(parameters)


def test_the_start_time_takes_no_prior():
    priors = {"events": {"death": {"start_time": dist.Normal()}}}
    with pytest.raises(jm.ArgumentError, match="unknown 'start_time'"):
        CASES[MARGINAL].model.fit(*CASES[MARGINAL].simulate(50), priors=priors)


def test_a_landmark_before_the_start_time_is_flagged_without_the_entry_column():
    visits, patients = CASES[MARGINAL].at_risk(3)
    result = known_case(MARGINAL).predict(
        visits, patients.drop(columns="entry"), landmark=1.9, horizons=[3]
    )
    assert set(result.flag) == {"landmark_before_entry"}
    assert result.risk.isna().all()


def test_a_risk_history_starts_at_the_start_time():
    visits = pd.DataFrame(
        {"id": 1, "t": [1.0, 2.0, 3.0], "y": 1.0, "trt": 0, "age": 50, "entry": 0}
    )
    history = known_case(CONDITIONAL).risk_history(visits, horizons=CALL["horizons"])
    assert_array_equal(history.flag == "landmark_before_entry", history.landmark < 2)
    assert_array_equal(history.risk.isna(), history.landmark < 2)


@pytest.mark.parametrize("verb", ["check", "random_effects"])
def test_an_event_before_the_start_time_raises(verb):
    visits, patients = CASES[MARGINAL].simulate(3)
    patients = patients.assign(entry=1.0, time=[1.5, 1.5, 2.0], status=[1, 0, 1])
    with pytest.raises(
        jm.DataError, match="start_time 2, but 'time' shows an earlier event for 1 patient"
    ):
        getattr(known_case(MARGINAL), verb)(visits[:0], patients)


def test_conditional_truncation_needs_the_entry_column(tmp_path):
    visits, patients = CASES[CONDITIONAL].at_risk(3)
    with pytest.raises(jm.DataError, match=r"entry column 'entry'\. With truncation='conditional'"):
        known_case(CONDITIONAL).predict(visits, patients.drop(columns="entry"), **CALL)
    with pytest.raises(jm.ModelError, match="truncation='conditional' needs entry"):
        build(truncation="conditional")
    with pytest.raises(jm.ModelError, match="truncation must be 'marginal' or 'conditional'"):
        build(entry="entry", truncation="left")
    (tmp_path / "model.toml").write_text(
        'entry = "entry"\ntruncation = "conditional"\n'
        'markers.y.formula = "y ~ time"\nevents.death.formula = "value(y)"\n'
    )
    assert jm.JointModel.from_toml(tmp_path / "model.toml").truncation == "conditional"
