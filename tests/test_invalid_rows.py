"""Duplicated rows, empty rows, and `on_invalid="flag"`."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxjm as jm
from benchmarks import cohorts
from jaxjm.cli import app
from jaxjm.design.visits import resolve_duplicates
from jaxjm.files import parts
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.policy import InputPolicy
from tests.helpers import CALL, assert_same_fit, risks

KINDS = {"pandas": pd.DataFrame, "polars": pl.from_pandas, "arrow": pa.Table.from_pandas}


def build_mixed_model(**options):
    markers = {"y": jm.Marker("y ~ time"), "n": jm.Marker("n ~ time", family=jm.Poisson())}
    return jm.JointModel(markers, {"death": jm.Event("value(y)")}, **options)


def count_rows(visits, model, action):
    cohort = Cohort.join(visits, None, model, InputPolicy(duplicate_visits=action))
    return len(resolve_duplicates(cohort.until(np.array([np.inf]))).who)


# Duplicates


@pytest.mark.parametrize("kind", KINDS)
def test_duplicates_are_rejected_dropped_or_retained(standard, tables, kind):
    visits, patients = tables
    doubled = KINDS[kind](pd.concat([visits, visits[:1]], ignore_index=True))
    with pytest.raises(jm.DataError, match=rf"1 patient \(id {visits.id[0]}\).*duplicate_visits"):
        standard.predict(doubled, patients, **CALL)
    dropped = risks(standard, doubled, patients, duplicate_visits="drop")
    assert_allclose(dropped, risks(standard, *tables), rtol=1e-12)
    replicated = pd.concat([visits, visits[:1].assign(y=visits.y[0] + 1e-12)])
    retained = risks(standard, doubled, patients, duplicate_visits="keep")
    assert_allclose(retained, risks(standard, replicated, patients), rtol=1e-9)
    assert abs(retained - dropped).max() > 1e-5


def test_duplicates_after_the_landmark_are_ignored(standard, tables):
    visits, patients = tables
    doubled = pd.concat([visits, visits[visits.t > 5]])
    assert_allclose(risks(standard, doubled, patients), risks(standard, *tables), rtol=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_dropped_duplicates_are_those_of_pandas(seed):
    values = np.random.default_rng(seed).integers(0, 3, (200, 4))
    wide = pd.DataFrame(values, columns=["id", "time", "y", "n"]).replace({"y": {0: np.nan}})
    assert count_rows(wide, build_mixed_model(), "drop") == len(wide.drop_duplicates())
    long = wide[:40].melt(["id", "time"])
    model = build_mixed_model(long=jm.Long("variable", "value"))
    assert count_rows(long, model, "drop") == len(long.drop_duplicates())


def test_equal_counts_and_empty_rows_are_no_error():
    visits = pd.DataFrame({"id": 1, "time": 0, "y": np.nan, "n": [2, 2, np.nan, np.nan]})
    assert count_rows(visits, build_mixed_model(), "raise") == 4


def test_fit_counts_dropped_duplicates_once(fitted, trial):
    doubled = pd.concat([trial[0]] * 2), trial[1]
    with pytest.raises(jm.DataError, match="duplicate_visits"):
        cohorts.model().fit(*doubled)
    assert_same_fit(cohorts.model().fit(*doubled, duplicate_visits="drop"), fitted)


def test_row_without_a_measurement_is_not_the_last_visit(standard):
    visits = pd.DataFrame({"id": [1, 1, 1, 2], "t": [0, 2, 6, 3], "y": [1, 2, np.nan, np.nan]})
    result = standard.predict(
        visits.assign(trt=0, age=50), landmark="last_visit", horizons=[1, 3, 5]
    )
    assert result.landmark[::3].tolist() == [2, 0]


@pytest.mark.parametrize(
    "option", [{"check_inputs": "no"}, {"duplicate_visits": True}, {"on_invalid": "skip"}]
)
def test_unknown_policy_is_rejected(standard, tables, option):
    with pytest.raises(jm.ArgumentError, match=f"{next(iter(option))} must be one of"):
        standard.predict(*tables, **CALL, **option)


# on_invalid="flag"


@pytest.fixture
def invalid_tables(tables):
    """Six faults, and the words that each patient's reason must contain."""
    visits, patients = (x.copy() for x in tables)
    ids, first_rows = patients.id.tolist(), visits.drop_duplicates("id").index
    visits["y"] = visits.y.astype(str)
    visits.loc[first_rows[[1, 3, 5]], "y"] = ["haemolysed", "clotted", "inf"]
    patients.loc[7, "age"] = np.nan
    patients = pd.concat([patients, patients[9:10]], ignore_index=True)
    visits = pd.concat([visits, visits[:1].assign(id=9999)], ignore_index=True)
    words = ["'haemolysed'", "'clotted'", "not finite", "'age' is missing", "repeats", "not in"]
    return visits, patients, dict(zip([*ids[1:10:2], 9999], words, strict=True))


def assert_only_invalid_are_flagged(result, expected, reasons):
    is_invalid = result.id.isin(reasons)
    valid = expected[~expected.id.isin(reasons)]
    assert result.id[~is_invalid].tolist() == valid.id.tolist()
    assert_allclose(result.risk[~is_invalid], valid.risk, rtol=1e-12)
    assert set(result.reason[~is_invalid].fillna("")) == {""}
    assert set(result.id[is_invalid]) == set(reasons)
    for row in result[is_invalid].itertuples():
        assert (row.flag, row.landmark, np.isnan(row.risk)) == ("invalid_input", 5, True)
        assert [word for word in reasons.values() if word in row.reason] == [reasons[row.id]]


@pytest.mark.parametrize("kind", KINDS)
def test_invalid_patients_are_flagged_with_their_reason(standard, tables, invalid_tables, kind):
    visits, patients, reasons = invalid_tables
    result = standard.predict(KINDS[kind](visits), KINDS[kind](patients), **CALL, on_invalid="flag")
    result = result if kind == "pandas" else result.to_pandas()
    assert result.id[::3].tolist() == [*patients.id, 9999]
    assert_only_invalid_are_flagged(result, standard.predict(*tables, **CALL), reasons)


@pytest.mark.parametrize("part_size", [100, 10**6])
def test_command_flags_invalid_patients(
    standard, tables, invalid_tables, tmp_path, monkeypatch, part_size
):
    monkeypatch.setattr(parts, "PART_SIZE", part_size)
    paths = [str(tmp_path / x) for x in ("model.json", "visits.csv", "patients.csv", "risks.csv")]
    standard.save(paths[0])
    for table, path in zip(invalid_tables[:2], paths[1:3], strict=True):
        table.to_csv(path, index=False)
    options = ["--landmark", "5", "--horizons", "1,3,5", "--on-invalid", "flag", "-o", paths[3]]
    outcome = CliRunner().invoke(app, ["predict", *paths[:3], *options])
    assert outcome.exit_code == 0 and "21 of 126 rows are flagged invalid_input" in outcome.stderr
    expected = standard.predict(*tables, **CALL)
    assert_only_invalid_are_flagged(pd.read_csv(paths[3]), expected, invalid_tables[2])


@pytest.mark.parametrize("invalid_ids", [[], [1], [1, 2]])
def test_invalid_patient_gets_no_other_patients_landmark(standard, invalid_ids):
    visits = pd.DataFrame({"id": [1, 2], "t": [1.0, 2.0], "y": 0.5, "trt": 0, "age": 50.0})
    visits["age"] = visits.age.mask(visits.id.isin(invalid_ids))
    result = standard.predict(visits, landmark="last_visit", horizons=[1, 3, 5], on_invalid="flag")
    assert result.horizon.tolist() == [1, 3, 5] * 2
    assert_allclose(result.landmark[::3], visits.t.mask(visits.age.isna()))
    assert result.risk.isna().tolist() == result.id.isin(invalid_ids).tolist()


def test_fault_of_a_whole_table_is_still_an_error(standard, tables):
    with pytest.raises(jm.DataError, match="'age'"):
        standard.predict(tables[0], tables[1].drop(columns="age"), **CALL, on_invalid="flag")


# Advice


def test_detection_limit_points_to_the_censored_family(standard, tables):
    visits, patients = tables
    visits = visits.assign(y=visits.y.astype(str).mask(visits.index == 0, "<0.1"))
    with pytest.raises(jm.DataError, match=r"'<0\.1'.*CensoredGaussian"):
        standard.predict(visits, patients, **CALL)


def test_advice_for_a_counting_process_table_works(fitted, trial):
    visits, patients = trial
    rows = visits.merge(patients)
    stops = rows.groupby("id").t.shift(-1)
    rows = rows.assign(time=stops.fillna(rows.time), status=rows.status * stops.isna())
    with pytest.raises(jm.DataError, match=r"\(start, stop\] table.*last row") as error:
        cohorts.model().fit(rows)
    assert "time_varying" not in str(error.value)
    outcomes = rows.groupby("id")[["time", "status"]].last().reset_index()
    assert_same_fit(cohorts.model().fit(rows.drop(columns=["time", "status"]), outcomes), fitted)
