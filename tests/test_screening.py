"""Implausible data: training summaries, flags, and refusals of another unit."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.catalogue import CASES
from benchmarks.false_alarms import (
    STUDIES,
    build_model,
    count_false_alarms,
    select_extreme_fifths,
    select_patients,
)
from jaxjm.design.records import code_study
from jaxjm.files import parts
from jaxjm.fitting.studies import Studies
from jaxjm.screening import implied, ranges
from jaxjm.screening.cohort import encode_and_screen
from jaxjm.screening.quantiles import summarize_column
from jaxjm.screening.training import screen_training_data
from jaxjm.screening.units import validate_units
from jaxjm.tables.policy import InputPolicy
from jaxjm.tables.results import Flag
from tests.conftest import SHARED_DATA, trial_files
from tests.helpers import CALL, known_case, slow

STANDARD = cohorts.SCENARIOS["standard"]


@pytest.fixture(scope="module")
def new_cohort():
    visits, patients = cohorts.at_risk(STANDARD, 200, seed=7)
    return visits, patients[["id", "trt", "age"]]


@pytest.fixture(params=["summary", "implied"])
def predictor(request, fitted, standard):
    return fitted if request.param == "summary" else standard


def scale_column(tables, column, factor):
    return [x.assign(**{column: x[column] * factor}) if column in x else x for x in tables]


def set_first_value(tables, column, value):
    copies = [x.astype({column: float}) if column in x else x for x in tables]
    next(x for x in copies if column in x).loc[0, column] = value
    return copies


def screen_tables(tables, model=None, check_inputs=True, **options):
    study = code_study(model or cohorts.model(), *tables, **options)
    return screen_training_data(Studies.of(study), check_inputs)


def screen_cohort(predictor, tables):
    """Run the checks of `predict` on all visits, without compiling a kernel."""
    predictor._ask(*tables, InputPolicy(), "last_visit", 1)


# Summaries


@pytest.mark.parametrize("unit", [1e-7, 1, 365.25e6])
@pytest.mark.parametrize("distribution", [stats.norm(), stats.norm(2000, 5), stats.lognorm(2)])
def test_summary_is_near_the_true_quantiles(distribution, unit):
    summary = summarize_column(unit * distribution.rvs(100_000, random_state=0))
    quantiles = np.array([summary.lower, summary.median, summary.upper]) / unit
    lower, median, upper = distribution.cdf(quantiles)
    assert 0.002 < lower < 0.011 and 0.4 < median < 0.6 and 0.989 < upper < 0.998
    assert summary.is_nonnegative == (distribution.ppf(1e-9) > 0)


@pytest.mark.parametrize(
    "distribution",
    [stats.norm(), stats.lognorm(2.5), stats.expon(), stats.poisson(0.3), stats.t(5, 10)],
)
def test_new_values_of_the_same_distribution_are_plausible(distribution):
    rng, fractions = np.random.default_rng(0), []
    for _ in range(20):
        summary = summarize_column(distribution.rvs(500, random_state=rng).astype(float))
        limits, values = ranges.compute_marker_limits(summary), distribution.rvs(5000, rng)
        fractions.append(
            [x.find_outside(values).mean() for x in (limits.ordinary, limits.plausible)]
        )
    assert (np.mean(fractions, 0) < [0.02, 0.0005]).all()


def test_summary_hides_single_patients():
    assert summarize_column(np.append(np.zeros(99), 37)) is None
    assert summarize_column(np.append(np.arange(100) % 2, 7)).upper == 1


def test_later_calendar_year_is_plausible():
    limits = ranges.compute_covariate_limits(summarize_column(2000.0 + np.arange(400) % 4))
    assert limits.plausible.find_outside(np.array([2012, 9999, 12])).tolist() == [False, True, True]


@pytest.mark.parametrize("count", [1, 15])
def test_missing_value_codes_in_training_do_not_change_the_limits(count):
    ages = np.random.default_rng(0).normal(50, 10, 400)
    summary = summarize_column(np.append(ages, [-9, 999] * count))
    assert summary.is_nonnegative and summary.lower > 20 and summary.upper < 80
    assert (
        ranges.compute_covariate_limits(summary).plausible.find_outside(np.array([-9, 999])).all()
    )


def test_saved_summary_has_no_value_of_a_patient(fitted, trial, new_cohort, tmp_path):
    fitted.save(tmp_path / "fit.json")
    summary = json.loads((tmp_path / "fit.json").read_text())["learnt"]["summary"]
    for saved, values in (
        (summary["markers"]["y"], trial[0].y),
        (summary["visit_times"], trial[0].t),
    ):
        assert not np.isin([saved[x] for x in ("lower", "median", "upper")], values).any()
        assert values.min() < saved["lower"] and saved["upper"] < values.max()
    tables = set_first_value(new_cohort, "age", -99)
    assert (
        jm.load(tmp_path / "fit.json")
        .predict(*tables, **CALL)
        .equals(fitted.predict(*tables, **CALL))
    )


# Flags


@pytest.mark.parametrize(("column", "value"), [("y", 999), ("y", -99), ("age", 999), ("age", -999)])
def test_implausible_value_withholds_only_that_patients_risk(predictor, new_cohort, column, value):
    expected = predictor.predict(*new_cohort, **CALL)
    result = predictor.predict(*set_first_value(new_cohort, column, value), **CALL)
    assert result.flag[:3].tolist() == ["implausible_value"] * 3
    assert result[["risk", "error"]][:3].isna().all(axis=None)
    assert_allclose(result.risk[3:], expected.risk[3:], rtol=1e-12)
    assert result.flag[3:].equals(expected.flag[3:])


@pytest.mark.parametrize(
    ("column", "value", "flag"),
    [
        ("age", 60, ""),
        ("age", 110, "outside_training_range"),
        ("age", -1, "implausible_value"),
        ("y", 14, "outside_training_range"),
        ("trt", 0.5, ""),
        ("trt", 2, "implausible_value"),
        ("t", -999, "implausible_value"),
    ],
)
def test_flags_follow_the_training_summary(fitted, new_cohort, column, value, flag):
    tables = set_first_value(new_cohort, column, value)
    row = fitted.predict(*tables, **CALL).iloc[0]
    unchecked = fitted.predict(*tables, **CALL, check_inputs=False).iloc[0]
    assert (row.flag, unchecked.flag) == (flag, "")
    assert_array_equal(row.risk, np.nan if flag == "implausible_value" else unchecked.risk)


def test_training_patients_are_inside_the_training_range(fitted, trial):
    flags = fitted.predict(*trial, landmark="last_visit", horizons=[1, 3, 5]).flag
    assert set(flags) == {"", "extrapolated"}


def test_values_after_the_landmark_inform_nothing(predictor, new_cohort):
    visits, patients = new_cohort
    corrupted = visits.assign(y=visits.y.mask(visits.t > 0.5, 1e6))
    call = {"landmark": 0.5, "horizons": [1, 3, 5]}
    expected = predictor.predict(visits, patients, **call)
    assert predictor.predict(corrupted, patients, **call).equals(expected)


def test_risk_history_is_withheld_from_the_implausible_visit_on(fitted):
    visits = pd.DataFrame({"id": 1, "t": [0, 1, 2, 3], "y": [0, 14, 999, 0], "trt": 0, "age": 50})
    history = fitted.risk_history(visits, horizons=[1, 3, 5]).query("horizon == 1")
    assert history.flag.tolist() == ["", "outside_training_range", *["implausible_value"] * 2]
    assert history.risk.isna().tolist() == [False, False, True, True]


def test_implied_scores_are_those_of_the_marginal_distribution(standard, trial, monkeypatch):
    monkeypatch.setattr(implied, "SAMPLE_SIZE", 130)
    visits, patients = scale_column(trial, "y", 2)
    histories = code_study(standard.design, visits, patients).histories
    (marker,) = implied.standardize_markers(standard.design, standard.kernel_model, histories)
    rows = visits.merge(patients)
    mean = 0.5 + (0.18 - 0.02 * rows.trt) * rows.t
    expected = (rows.y - mean) / np.sqrt(1 + 2 * 0.07 * rows.t + 0.032 * rows.t**2 + 0.35**2)
    assert_allclose(marker.sample.values, expected[rows.id % 3 == 0])
    is_extreme = abs(marker.extremes.values) > 4
    assert is_extreme.sum() > 20 and len(is_extreme) < len(rows) / 2
    assert_allclose(marker.extremes.values[is_extreme], expected[abs(expected) > 4])
    assert_array_equal(marker.extremes.patient_indices[is_extreme], rows.id[abs(expected) > 4])


def test_simulated_patients_of_every_kind_of_model_are_plausible(case_name):

    predictor, tables = known_case(case_name), CASES[case_name].simulate(300)
    study = code_study(predictor.design, *tables)
    screening = encode_and_screen(
        predictor.design, predictor.kernel_model, study.cohort, study.ended
    )[1]
    validate_units([screening.shift])
    assert np.mean(screening.compute_flags() > 0) < 0.03
    assert Flag.IMPLAUSIBLE_VALUE not in screening.compute_flags()


# A cohort in another unit


@pytest.mark.parametrize(
    ("column", "factor"),
    [("y", 10), ("age", 12), ("age", 0.1), ("t", 12), ("t", 365.25), ("t", 1 / 12)],
)
def test_cohort_in_another_unit_is_rejected(fitted, new_cohort, column, factor):
    with pytest.raises(jm.DataError, match=f"unit.*'{column}'.*check_inputs=False") as error:
        fitted.predict(*scale_column(new_cohort, column, factor), **CALL)
    assert str(error.value).count("The column") == 1


@pytest.mark.parametrize(("column", "factor"), [("y", 10), ("age", 12)])
def test_specified_parameters_imply_the_unit(standard, new_cohort, column, factor):
    with pytest.raises(jm.DataError, match=f"unit.*'{column}'"):
        standard.predict(*scale_column(new_cohort, column, factor), **CALL)


@pytest.mark.parametrize("has_summary", [True, False])
def test_pbc_in_micromoles_is_rejected_and_its_sickest_fifth_is_not(pbc, has_summary):
    visits, patients = pbc
    marker = jm.Marker("log(serBilir) ~ year", "1 + year")
    event = jm.Event("age + value(y)", jm.Weibull())
    fit = jm.JointModel({"y": marker}, {"death": event}, **STUDIES["pbc"].columns).fit(*pbc)
    predictor = fit if has_summary else fit.model.with_parameters(fit.parameters)
    for ids in (patients.id, patients.id[patients.years > 5]):
        with pytest.raises(jm.DataError, match="'serBilir' is too high"):
            screen_cohort(
                predictor, scale_column(select_patients(pbc, "id", ids), "serBilir", 17.1)
            )
    for tables in select_extreme_fifths(pbc, fit.model, STUDIES["pbc"]):
        screen_cohort(predictor, tables)
    flags = predictor.predict(
        *set_first_value((visits, patients), "serBilir", 1900), landmark=0, horizons=[1, 3, 5]
    ).flag
    assert np.flatnonzero(flags == "implausible_value").tolist() == [0, 1, 2]


def test_binary_covariate_coded_1_or_2_is_rejected(fitted, new_cohort):
    visits, patients = new_cohort
    with pytest.raises(jm.DataError, match=r"'trt'.*0 or 1"):
        fitted.predict(visits, patients.assign(trt=patients.trt + 1), **CALL)


def test_binary_covariate_coded_0_or_1_is_rejected_by_a_model_of_1_or_2(trial):
    visits, patients = trial
    fit = cohorts.model().fit(visits, patients.assign(trt=patients.trt + 1))
    with pytest.raises(jm.DataError, match=r"'trt'.*1 or 2"):
        fit.arrays(visits, patients)


def test_short_histories_in_months_are_rejected(fitted, new_cohort):
    visits, patients = new_cohort
    with pytest.raises(jm.DataError, match="'t' is too high"):
        fitted.arrays(*scale_column((visits[visits.t < 1.8], patients), "t", 12))


def test_fit_accepts_its_training_tables_with_empty_rows(trial):
    tables = trial[0].assign(y=trial[0].y.mask(trial[0].t > 1.5)), trial[1]
    assert len(cohorts.model().fit(*tables).arrays(*tables).covariates) == len(trial[1])


def test_sickest_fifth_of_a_skewed_marker_is_accepted_without_a_summary(pbc):
    model = build_model(STUDIES["pbc"]._replace(markers=["serBilir"]))
    predictor = model.with_parameters(model.fit(*pbc).parameters)
    for tables in select_extreme_fifths(pbc, model, STUDIES["pbc"]):
        screen_cohort(predictor, tables)
    with pytest.raises(jm.DataError, match="'serBilir' is too high"):
        screen_cohort(predictor, scale_column(pbc, "serBilir", 17.1))


def test_small_cohort_is_flagged_and_not_rejected(fitted, new_cohort):
    visits, patients = scale_column(new_cohort, "age", 12)
    result = fitted.predict(visits[visits.id.isin(patients.id[:49])], patients[:49], **CALL)
    assert set(result.flag) == {"implausible_value"}
    with pytest.raises(jm.DataError, match="50 patients"):
        fitted.predict(visits[visits.id.isin(patients.id[:50])], patients[:50], **CALL)


def test_one_long_record_in_another_unit_does_not_reject_the_cohort(fitted, new_cohort):
    visits, patients = new_cohort
    record = pd.DataFrame({"id": patients.id[0], "t": np.linspace(0.01, 5, 2000), "y": 500.0})
    result = fitted.predict(pd.concat([visits, record]), patients, **CALL)
    assert result.risk.isna().sum() == 3


def test_longer_follow_up_is_not_another_unit(fitted, new_cohort):
    visits, patients = new_cohort
    longer = pd.concat([visits.assign(t=visits.t + 14 * k) for k in range(4)])
    assert fitted.predict(longer, patients, **CALL).equals(fitted.predict(visits, patients, **CALL))


def test_streamed_partitions_are_judged_together(fitted, new_cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_SIZE", 200)  # about 15 patients in each
    paths, output = [tmp_path / "visits.parquet", tmp_path / "patients.parquet"], tmp_path / "o.csv"
    for table, path in zip(scale_column(new_cohort, "age", 12), paths, strict=True):
        table.to_parquet(path)
    with pytest.raises(jm.DataError, match=r"200 patients.*'age'.*inputs\)\.$"):
        fitted.predict(*paths, **CALL, output=output)
    assert not output.exists()


@pytest.mark.parametrize(
    ("verb", "options"),
    [
        ("explain", CALL),
        ("forecast", CALL),
        ("evaluate", CALL),
        ("benchmark", CALL),
        ("risk_curve", {"landmark": 5, "horizon": 1}),
        ("risk_history", {"horizons": 1}),
        ("next_measurement", CALL | {"delays": 1}),
        ("shortcuts", CALL | {"step": 1}),
        ("check", {}),
        ("random_effects", {}),
        ("arrays", {}),
    ],
)
def test_every_verb_rejects_another_unit_and_duplicates(fitted, trial, verb, options):
    with pytest.raises(jm.DataError, match=r"unit.*'age'"):
        getattr(fitted, verb)(*scale_column(trial, "age", 12), **options)
    with pytest.raises(jm.DataError, match="duplicate_visits"):
        getattr(fitted, verb)(pd.concat([trial[0]] * 2), trial[1], **options, check_inputs=False)


def test_simulation_rejects_covariates_in_another_unit(fitted, new_cohort):
    patients = scale_column(new_cohort, "age", 0.1)[1]
    with pytest.raises(jm.DataError, match=r"unit.*'age'"):
        fitted.simulate(patients, visit_gap=1)
    assert len(fitted.simulate(patients, visit_gap=1, check_inputs=False)[1]) == len(patients)


@pytest.mark.parametrize(
    ("verb", "factor"), [("evaluate", 12), ("evaluate", 1 / 12), ("check", 12)]
)
def test_outcomes_in_another_unit_are_rejected(fitted, trial, verb, factor):
    with pytest.raises(jm.DataError, match=r"'time'.*unit"):
        getattr(fitted, verb)(
            *scale_column(trial, "time", factor), **CALL if verb == "evaluate" else {}
        )


def test_evaluate_scores_and_counts_implausible_patients(fitted, trial):
    visits, patients = trial
    ids = patients.id[patients.time > 5][:2]
    tables = visits, patients.assign(age=patients.age.mask(patients.id.isin(ids), -9))
    result = fitted.evaluate(*tables, **CALL)
    assert set(result.n_implausible) == {2}
    assert result.estimate.equals(fitted.evaluate(*tables, **CALL, check_inputs=False).estimate)


@pytest.mark.parametrize("name", [x if x == "aids" else slow(x) for x in STUDIES])
def test_real_studies_raise_no_false_alarm(name):
    trial_files(name)
    counts = count_false_alarms(name, SHARED_DATA, split_count=1)
    assert counts["rejected"] == 0 and counts["withheld"] < 0.005 * counts["risks"]
    assert counts["detected"] == counts["changes"]


# Fitting


@pytest.mark.parametrize("factor", [7, 365.25, 1 / 12])
def test_fit_rejects_follow_up_in_another_unit(trial, factor):
    tables = scale_column(trial, "time", factor)
    with pytest.raises(jm.DataError, match=r"'time'.*'t'.*unit.*check_inputs=False"):
        cohorts.model().fit(*tables, drop_late_visits=True)


@pytest.mark.parametrize("count", [1, 30])
def test_fit_rejects_some_patients_follow_up_in_days(trial, count):
    visits, patients = trial
    ids = patients.id[patients.time > 2][:count]
    times = patients.time.mask(patients.id.isin(ids), patients.time * 365.25)
    with pytest.raises(jm.DataError, match=rf"'time'.* for {count} patient.*\(id {ids.iloc[0]}"):
        cohorts.model().fit(visits, patients.assign(time=times))


def test_early_measurements_are_fitted_as_the_message_advises(trial):
    visits, patients = trial
    with pytest.raises(jm.DataError, match=r"only early.*check_inputs=False"):
        cohorts.model().fit(visits[visits.t < 2], patients)
    fit = cohorts.model().fit(visits[visits.t < 2], patients, check_inputs=False)
    row = fit.summary().table.loc["death: value(y)"]
    assert abs(row.estimate - STANDARD.alpha) < 3 * row.standard_error
    assert fit.design.learnt.summary is not None


def test_truncated_and_skewed_follow_up_are_accepted(trial):
    visits, patients = trial
    truncated = patients.assign(time=patients.time.clip(upper=2))
    assert screen_tables((visits, truncated), drop_late_visits=True) == []
    with pytest.raises(jm.DataError, match="unit"):
        screen_tables(
            scale_column((visits, patients.assign(time=patients.time.clip(upper=8))), "t", 12),
            drop_late_visits=True,
        )
    is_cured = patients.id % 5 == 0
    times = (patients.time / 10).mask(is_cured, 60).to_numpy()
    screen_tables(
        (
            visits.assign(t=visits.t * (times / patients.time).to_numpy()[visits.id]),
            patients.assign(time=times),
        )
    )
    for seed in range(20):
        times = np.random.default_rng(seed).weibull(0.7, len(patients))
        scaled = visits.assign(t=visits.t * (times / patients.time).to_numpy()[visits.id])
        screen_tables((scaled, patients.assign(time=times)))


def test_fit_reports_extreme_values_and_keeps_them(trial):
    tables = set_first_value(trial, "age", -9)
    with pytest.warns(jm.FitWarning, match=r"'age'.*extreme.*See the id 0"):
        fit = cohorts.model().fit(*tables)
    assert fit.converged and [x.kind for x in fit.troubles] == ["extreme_value"]
    assert fit.log_likelihood == cohorts.model().fit(*tables, check_inputs=False).log_likelihood
    (trouble,) = screen_tables(set_first_value(trial, "y", 1900))
    assert trouble.patients == (0,) and "1900" not in trouble.message
