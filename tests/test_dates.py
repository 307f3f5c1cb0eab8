"""Calendar dates give the same answers as the times that they stand for."""

import datetime
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import jaxjm as jm
from benchmarks.catalogue import CASES
from jaxjm.cli import app
from tests.helpers import CALL, assert_same_fit, changed, known_case, risks

CASE, YEAR = CASES["calendar_dates"], pd.Timedelta(days=365.25)
TOML = """
time = "t"
event_time = "time"
status = "status"
origin = "enrolled"
unit = "years"
long = {name = "test", value = "result"}
markers.y = {formula = "y ~ t + t:trt", random = "1 + t", family = "gaussian"}
events.death = {formula = "trt + age + value(y)", baseline = "weibull"}
"""


@pytest.fixture(scope="module")
def dated():
    return CASE.at_risk(30)


@pytest.fixture(scope="module")
def known():
    return known_case("calendar_dates")


@pytest.fixture(scope="module")
def undated(known):
    return changed(known.model, origin=None, unit=None).with_parameters(known.parameters)


def as_times(visits, patients):
    origins = visits.id.map(patients.set_index("id").enrolled)
    ended = (patients.time - patients.enrolled) / YEAR
    return visits.assign(t=(visits.t - origins) / YEAR), patients.assign(time=ended)


def spelt(tables, change):
    return [
        t.assign(**{c: change(t[c]) for c in ("t", "time", "enrolled") if c in t}) for t in tables
    ]


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d %b %Y",
        "%d%b%Y",
        "%d%b%Y:%H:%M:%S",
        "%Y-%m-%d %H:%M:%S UTC",
        "%m/%d/%Y %I:%M %p -05:00",
        "%B %d, %Y",
    ],
)
def test_spellings(known, undated, dated, form):
    found = risks(known, *spelt(dated, lambda x: x.dt.strftime(form)))
    assert_allclose(found, risks(undated, *as_times(*dated)), atol=1e-12)


def test_types_of_column(known, dated):
    expected = risks(known, *dated)
    assert_array_equal(risks(known, *spelt(dated, lambda x: x.dt.date)), expected)
    assert_array_equal(risks(known, *map(pl.from_pandas, dated)), expected)
    assert_array_equal(risks(known, *spelt(dated, lambda x: x.dt.tz_localize("UTC"))), expected)
    assert_array_equal(risks(known, dated[0].merge(dated[1], how="right")), expected)


@pytest.mark.parametrize(
    "date", ["2009-06-01", datetime.date(2009, 6, 1), np.datetime64("2009-06-01"), "today"]
)
def test_a_date_as_the_landmark(known, undated, dated, date):
    visits, patients = dated[0], dated[1].assign(today=pd.Timestamp("2009-06-01"))
    result = known.predict(
        visits, patients, landmark=date, times=["2010-06-01", "2011-01-01", "2012-01-01"]
    )
    own = (patients.today - patients.enrolled) / YEAR
    assert 0 < (own < 0).sum() < len(own)
    assert_array_equal(result.flag[::3] == "landmark_before_entry", own < 0)
    tables = as_times(visits, patients.assign(own=own.clip(0)))
    expected = risks(undated, *tables, landmark="own", horizons=np.array([365, 579, 944]) / 365.25)
    assert_allclose(
        result.risk, np.where(own.to_numpy()[:, None] < 0, np.nan, expected).ravel(), atol=1e-9
    )


def test_numeric_landmark_with_dates_as_times(known, dated):
    visits, patients = dated
    times = ["2020-01-01", "2021-01-01", "2022-01-01"]
    result = known.predict(visits, patients, landmark=5, times=times)
    expected = known.predict(visits, patients.assign(start=5.0), landmark="start", times=times)
    assert result.risk.notna().any()
    assert_allclose(result.risk, expected.risk, atol=1e-12)


def test_a_visit_on_the_landmarks_date_counts(known, dated):
    visits, patients = dated
    last = visits.dropna().iloc[3]
    result = known.predict(visits, patients, **CALL | {"landmark": last.t}).set_index("id")
    assert (
        result.n_visits[last.id].iloc[0]
        == (visits.dropna().query("id == @last.id").t <= last.t).sum()
    )


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("03/04/2020", "'03/04/2020', which could have the day or the month first"),
        ("2020-02-30", "'2020-02-30', which is not a date"),
        ("3/4/20", "not a date"),
        (43000, "43000, where a model with an origin needs dates"),
        (pd.Timestamp("2020-01-01", tz="UTC"), "time zone"),
        ("01/31/2024 10:30 PM -05:00", "time zone"),
        ("31 Jan 2024 10:00 GMT+2", "not a date"),
    ],
)
def test_doubtful_dates_are_refused(known, dated, value, message):
    with pytest.raises(jm.DataError, match=message):
        risks(known, dated[0].assign(t=value), dated[1])


def test_objects_cannot_mix_time_zones(known, dated):
    times = dated[0].t.astype(object)
    times[1] = times[1].tz_localize("UTC")
    with pytest.raises(jm.DataError, match="no time zone where other rows have one"):
        risks(known, dated[0].assign(t=times), dated[1])


def test_the_year_9999_is_a_date(known, dated):
    found = risks(known, dated[0], dated[1].assign(time="9999-12-31"))
    assert_array_equal(found, risks(known, *dated))


def test_dates_need_an_origin(undated, dated):
    with pytest.raises(jm.DataError, match=r"JointModel\(origin="):
        risks(undated, *dated)
    with pytest.raises(jm.ArgumentError, match="the model's times are numbers"):
        risks(undated, *as_times(*dated), landmark="2020-01-01")


def test_the_commands_take_dates_in_a_long_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    visits, patients = CASE.simulate(200)
    long = visits.rename(columns={"y": "result"}).assign(test="y")
    for name, table in (("visits", long), ("patients", patients)):
        table.to_csv(f"{name}.csv", sep=";", decimal=",", date_format="%d.%m.%Y", index=False)
    (tmp_path / "model.toml").write_text(TOML)

    def run(command):
        done = CliRunner().invoke(app, command.split())
        assert done.exit_code == 0, done.output
        return done.stdout

    run("fit model.toml visits.csv patients.csv -o fit.json")
    fit = jm.load("fit.json")
    assert_same_fit(
        fit, changed(CASE.model, origin=None, unit=None).fit(*as_times(visits, patients))
    )
    found = run("predict fit.json visits.csv patients.csv --landmark 2011-01-01 --horizons 1,3,5")
    expected = risks(fit, long, patients, landmark="2011-01-01")
    assert_allclose(pd.read_csv(io.StringIO(found)).risk, expected.ravel())
    drawn = pd.read_csv(
        io.StringIO(run("simulate fit.json patients.csv --follow-up 2012-01-01 --visit-gap 1"))
    )
    assert pd.to_datetime(drawn.time).max() == pd.Timestamp("2012-01-01")
    assert set(drawn.test) == {"y"}
