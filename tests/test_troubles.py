"""Data that a fit refuses, its failures to converge, and its findings."""

import json
from dataclasses import replace

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxjm as jm
from benchmarks import cohorts
from jaxjm.fitting.result import Trouble
from tests.helpers import CALL, SAVED, assert_same_fit, errors, risks, slow

STANDARD, MODEL = cohorts.SCENARIOS["standard"], cohorts.model()
FINDINGS = ("boundary", "few_events", "wild_value")


def troubled(kind, message, *tables, model=MODEL, converged=True):
    with pytest.warns(jm.FitWarning) as caught:
        fit = model.fit(*tables)
    assert fit.converged == converged
    assert fit.troubles[0].kind == kind
    warning, summary = str(caught[0].message), " ".join(str(fit.summary()).split())
    assert message in warning and message in summary
    assert warning.startswith("Finding:" if kind in FINDINGS else "The fit did not converge.")
    assert ("NOT CONVERGED" not in summary) == (", converged." in summary) == converged
    flags = fit.predict(*tables, **CALL).dropna(subset="risk").flag
    assert len(flags)
    assert (flags.str.contains("fit_not_converged") != converged).all()
    return fit


def unknown(fit):
    return errors(fit).index[errors(fit).isna()].tolist()


def changed(table, column, row, value):
    return table.assign(**{column: table[column].astype(object).mask(table.index == row, value)})


def test_a_slope_variance_of_zero():
    tables = cohorts.simulate(replace(STANDARD, D=np.diag([1, 0])), 600)
    fit = troubled("boundary", "'y: t' has a variance at 0", *tables)
    assert unknown(fit) == ["cov(y: Intercept, y: t)", "var(y: t)"]
    assert fit.log_likelihood >= cohorts.model(random="1").fit(*tables).log_likelihood


@pytest.mark.parametrize(
    ("kind", "converged"),
    [*((x, True) for x in FINDINGS), *((x, False) for x in ("no_optimum", "integration", "other"))],
)
def test_a_saved_fit_is_judged_by_the_kinds_of_its_troubles(tmp_path, kind, converged):
    content = json.loads((SAVED / "version_2.json").read_text())
    content["estimation"]["troubles"] = [{"kind": kind, "message": "A message."}]
    (tmp_path / "fit.json").write_text(json.dumps(content))
    fit = jm.load(tmp_path / "fit.json")
    assert fit.troubles == [Trouble(kind, "A message.")]
    assert fit.converged == converged != fit.troubles[0].is_failure
    assert ("NOT CONVERGED" not in str(fit.summary())) == converged


def test_an_influential_patient_in_real_data_is_a_finding(pbc):
    names = {"prothrombin": "y", "year": "t", "years": "time", "status2": "status"}
    visits, patients = (
        x.drop(columns="status", errors="ignore").rename(columns=names) for x in pbc
    )
    patients = patients.assign(trt=1 * (patients.drug == "placebo"))
    troubled("wild_value", "See the id", visits[["id", "t", "y"]], patients)


def test_collinear_covariates_spoil_only_themselves(trial):
    tables = trial[0], trial[1].assign(age=3 * trial[1].trt + 2)
    fit = troubled("collinear", "'death: trt', 'death: age'", *tables, converged=False)
    assert unknown(fit) == ["death: trt", "death: age", "death: baseline intercept"]
    reduced = cohorts.model(event="trt + value(y)").fit(*tables)
    assert fit.aic == pytest.approx(reduced.aic, abs=1e-4)
    assert_allclose(errors(fit).dropna(), errors(reduced)[errors(fit).dropna().index], rtol=1e-3)
    assert_allclose(risks(fit, *tables), risks(reduced, *tables), atol=1e-4)


@pytest.mark.parametrize("baseline", [jm.Weibull(), slow(jm.Spline())], ids=str)
def test_five_events(trial, baseline):
    patients = trial[1].assign(status=trial[1].status * (trial[1].status.cumsum() <= 5))
    troubled("few_events", "Too few events: 5", trial[0], patients, model=cohorts.model(baseline))


def test_a_group_without_events_until_it_has_a_prior(trial):
    tables = trial[0], trial[1].assign(status=trial[1].status * (1 - trial[1].trt))
    fit = troubled("undetermined", "'death: trt'", *tables, converged=False)
    assert unknown(fit) == ["death: trt"]
    with pytest.raises(jm.ArgumentError, match="has none for 'death: trt'"):
        fit.predict(*tables, **CALL, uncertainty=True)
    prior = {"events": {"death": {"coefficients": {"trt": dist.Normal(0, 2)}}}}
    assert MODEL.fit(*tables, priors=prior).converged


@pytest.mark.parametrize("value", [50, 1e8])
def test_one_wild_value_names_its_patient_but_not_in_the_file(trial, value, tmp_path):
    visits, patients = (table.assign(id="patient-" + table.id.astype(str)) for table in trial)
    visits = changed(visits, "y", 50, value)
    troubled("wild_value", repr(visits.id[50]), visits, patients).save(tmp_path / "fit.json")
    assert "patient-" not in (tmp_path / "fit.json").read_text()
    assert jm.load(tmp_path / "fit.json").troubles[0].kind == "wild_value"


def test_a_record_to_which_the_fit_bends_is_named(trial):
    visits, patients = cohorts.simulate(STANDARD, 600, seed=1)
    troubled("wild_value", "See the id 50.", visits, changed(patients, "age", 50, 999))
    rng = np.random.default_rng(0)
    weighted = trial[1].assign(w=np.where(trial[1].trt, 200, 1) * rng.uniform(1, 2, 400))
    assert MODEL.fit(trial[0], weighted, weights="w").converged


def test_patients_of_weight_zero_leave_no_trace(trial):
    visits, patients = trial[0], trial[1].assign(w=1 * (trial[1].id >= 20))
    labels = patients.trt.map({0: "b", 1: "c"}).where(patients.w > 0, "a")
    patients = patients.assign(trt=labels, age=patients.age.where(patients.w > 0))
    expected = MODEL.fit(visits.query("id >= 20"), patients[20:])
    for tables in ((visits, patients), (visits.merge(patients),)):
        assert_same_fit(MODEL.fit(*tables, weights="w"), expected, within=1e-6)


def test_three_patients_reach_no_optimum(trial):
    with pytest.warns(jm.FitWarning):
        fit = MODEL.fit(trial[0].query("id < 3"), trial[1][:3].assign(status=[0, 1, 0]))
    assert {"few_events"} < {trouble.kind for trouble in fit.troubles}


def test_a_visit_on_the_day_of_the_event_is_fine_and_a_later_one_is_not(trial, fitted):
    visits, patients = trial
    last = pd.DataFrame({"id": [3], "t": [patients.time[3]], "y": [1.0]})
    for dtype in (np.float64, np.float32):
        same_day = MODEL.fit(pd.concat([visits, last]), patients.astype({"time": dtype}))
        assert same_day.estimation.sizes.measurements == {"y": len(visits) + 1}
    late = pd.concat([visits, last.assign(t=last.t + 0.01)])
    with pytest.raises(jm.DataError, match=r"'t' is after.*'time'.*\(id 3\).*drop_late_visits"):
        MODEL.fit(late, patients)
    dropped = MODEL.fit(late, patients, drop_late_visits=True)
    assert_same_fit(dropped, fitted, within=1e-9)
    assert "1 visit(s) after the end of follow-up were left out" in str(dropped.summary())


@pytest.mark.parametrize(
    ("table", "column", "value", "message"),
    [
        (1, "age", None, r"'age' is missing.*\(id 7\)"),
        (1, "age", "unknown", r"'age' holds 'unknown'.*\(id 7\)"),
        (1, "age", 1e200, r"'age' is past.*\(id 7\)"),
        (1, "time", None, r"'time' is missing.*\(id 7\)"),
        (1, "time", -1.0, r"'time' is negative.*\(id 7\)"),
        (1, "time", np.inf, r"'time' is infinite.*\(id 7\)"),
        (1, "status", None, r"'status' is missing.*\(id 7\)"),
        (1, "status", 2, r"'status' holds 2.*\(id 7\).*values found are 0, 1, 2"),
        (1, "id", 8, r"repeats an id.*\(id 8\)"),
        (0, "id", 999, r"not in the patients table.*\(id 999\)"),
        (0, "t", None, r"visit time 't' is missing.*\(id \d\)"),
        (0, "y", np.inf, r"'y'.*not finite.*\(id \d\)"),
    ],
)
def test_bad_cells_name_their_column_and_patient(trial, table, column, value, message):
    tables = list(trial)
    tables[table] = changed(tables[table], column, 7, value)
    with pytest.raises(jm.DataError, match=message):
        MODEL.fit(*tables)


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda v, p: (v, p.assign(status=p.status + 1)), {}, "values found are 1, 2"),
        (lambda v, p: (v, p.assign(status=p.status.map({0: "alive", 1: "dead"}))), {}, "'dead'"),
        (lambda v, p: (v, p.assign(status=0)), {}, "None of the 400 patients has the event"),
        (lambda v, p: (v.merge(p).assign(age=lambda x: x.age + x.t),), {}, "'age' changes between"),
        (
            lambda v, p: (v, p.assign(trt=["Old.", *["old", "new", "new"] * 133])),
            {},
            r"'Old.', 'old'.*id 0",
        ),
        (lambda v, p: (v.assign(y=np.nan), p), {}, "never measured"),
        (lambda v, p: (v.assign(y=2.0), p), {}, "is constant"),
        (lambda v, p: (v[:0], p[:0]), {}, "no patient"),
        (lambda v, p: (v, p.drop(columns="status")), {}, "column 'status'"),
        (lambda v, p: (v[:0], p.assign(time=0.0)), {}, "no event at time 0"),
        (lambda v, p: (v, p.assign(w=p.trt - 0.5)), {"weights": "w"}, "'w' is negative"),
        (lambda v, p: (v, p), {"weights": np.ones(400)}, "name of a column"),
        (lambda v, p: (v, p), {"robust": "yes"}, "True or False"),
    ],
)
def test_bad_tables_and_options(trial, spoil, options, message):
    with pytest.raises(jm.InputError, match=message):
        MODEL.fit(*spoil(*trial), **options)


def test_the_log_of_zero_and_a_model_without_outcomes(trial):
    visits = changed(trial[0].assign(y=np.exp(trial[0].y)), "y", 7, 0.0)
    with pytest.raises(jm.DataError, match=r"'y'.*not finite.*\(id \d\).*log\(0\)"):
        cohorts.model(marker="log(y) ~ t").fit(visits, trial[1])
    with pytest.raises(jm.ModelError, match="outcome column 'time' as a covariate"):
        cohorts.model(event="time + value(y)").fit(*trial)
    with pytest.raises(jm.ModelError, match="event_time"):
        cohorts.model(event_time=None, status=None).fit(*trial)


def test_coding_is_frozen_at_the_fit(trial, fitted):
    visits, patients = trial
    labels = patients.trt.map({0: "old", 1: "new"})
    fit = MODEL.fit(visits, patients.assign(trt=pd.Categorical(labels, ["unused", "old", "new"])))
    assert [*fit.parameters["events"]["death"]["coefficients"]] == ["trt[T.new]", "age", "value(y)"]
    expected = risks(fitted, *trial)
    reordered = patients.assign(trt=pd.Categorical(labels, ["new", "old"]))
    assert_allclose(risks(fit, visits, reordered), expected, atol=1e-8)
    one = patients.index[patients.time > 5][0]
    alone = visits[visits.id == one], patients.assign(trt=labels).loc[[one]]
    assert_allclose(risks(fit, *alone)[0], expected[one], atol=1e-8)
    with pytest.raises(jm.DataError, match="'unused', which the model does not know"):
        fit.predict(visits, patients.assign(trt="unused"), **CALL)
    with pytest.raises(jm.DataError, match="text labels"):
        fit.predict(visits, patients, **CALL)
