"""How covariate paths, labels, recurrences and limits are read from tables and from files."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import jaxjm as jm
from jaxjm.cli import app
from jaxjm.files.reading import open_readers, read_typed
from jaxjm.files.wanted import Wanted

ARM = "C(arm, levels=['IFN', 'NA'])"
RATE = {"intercept": np.log(0.1), "shape": 1}
VISITS = pd.DataFrame({"id": 1, "time": [0.0, 1, 1], "y": [1, 1, 2]})
PATIENTS = pd.DataFrame({"id": [1]})


def known(gamma, marker=None, values=None, data=None, event=None, **options):
    """The hazard is 0.1 times what the covariates make it."""
    formula = " + ".join(name.split("[T.")[0] for name in gamma) or "1"
    model = jm.JointModel(
        {"y": marker or jm.Marker("y ~ 1")},
        {"death": jm.Event(formula, jm.Weibull(), **event or {})},
        **options,
    )
    parameters = {
        "markers": {
            "y": {"coefficients": {"Intercept": 0}, "sigma": 1} if values is None else values
        },
        "random_effects": {"covariance": [[1]]},
        "events": {"death": {"coefficients": gamma, "baseline": RATE}},
    }
    if model.recurrent:
        parameters["recurrent"] = {"again": {"coefficients": {}, "baseline": RATE}}
    return model.with_parameters(parameters, data)


def yes_or_no(family, data=None):
    return known({}, jm.Marker("y ~ 1", family=family), {"coefficients": {"Intercept": 0}}, data)


def run(command):
    done = CliRunner().invoke(app, command.split())
    assert done.exit_code == 0, done.output
    return pd.read_csv(io.StringIO(done.stdout), keep_default_na=False)


@pytest.fixture
def treated():
    return known({f"{ARM}[T.NA]": -2}, time_varying=["arm"])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_level_called_na_is_a_change_and_a_blank_is_not(treated):
    visits = pd.DataFrame({"id": 1, "time": [0, 1, 2], "y": 0, "arm": ["IFN", "NA", " "]})
    found = treated.predict(visits, landmark=2, horizons=1).risk
    assert_allclose(found, -np.expm1(-0.1 * np.exp(-2)), atol=1e-9)
    with pytest.raises(jm.DataError, match="'time' is missing"):
        treated.arrays(visits.assign(time=[0, None, 2], y=None))


def test_blank_text_is_no_level():
    patients = pd.DataFrame({"id": [1, 2, 3], "site": ["a", "b", ""]})
    with pytest.raises(jm.DataError, match=r"'site' is missing.*id 3"):
        known({"site[T.b]": 1}, data=(VISITS, patients)).arrays(VISITS, patients)
    declared = known({f"C(site, levels=['', 'a', 'b'])[T.{x}]": 1 for x in "ab"})
    assert_array_equal(declared.arrays(VISITS, patients).covariates, [[1, 0], [0, 1], [0, 0]])


@pytest.mark.parametrize(
    "y", [["yes", "", "no"], pd.Categorical([1, None, 0], [1, 0]), [True, None, False]]
)
def test_answers_keep_their_meaning(y):
    visits = VISITS.assign(y=y)
    found = yes_or_no(jm.Bernoulli(), visits).arrays(visits).visits[0]
    assert_array_equal(found.values[found.mask], [1, 0])


@pytest.mark.parametrize("entry", [None, "entry"])
def test_nothing_is_read_of_a_patient_who_has_yet_to_enter(entry):
    options = {"origin": "born", "unit": "years", "time_varying": ["arm"], "entry": entry}
    dates = ["2020-01-01", "2023-01-01"]
    visits = pd.DataFrame({"id": [1, 2], "time": dates, "y": [0, np.inf], "arm": ["IFN", "?"]})
    patients = pd.DataFrame({"id": [1, 2], "entry": dates, "born": dates[0] if entry else dates})
    found = known({f"{ARM}[T.NA]": -2}, **options).predict(
        visits, patients, landmark="2022-01-01", horizons=1
    )
    assert_allclose(found.risk, [-np.expm1(-0.1), np.nan], atol=1e-9)
    assert (list(found.flag), list(found.n_visits)) == (["", "landmark_before_entry"], [1, 0])


def test_a_misspelt_time_varying_column_is_refused(treated):
    with pytest.raises(jm.DataError, match="column 'Arm', and none for"):
        treated.arrays(VISITS.assign(Arm="NA"), PATIENTS.assign(arm="IFN"))
    with pytest.raises(jm.DataError, match="lacks 'b', and has 'bb'"):
        known({"a": 1, "b": 1}, time_varying=["a", "b"]).simulate(
            PATIENTS.assign(a=0, b=0),
            visit_gap=1,
            changes=VISITS.assign(a=1, bb=1).drop(columns="y"),
        )


def test_recurrences_at_one_time_are_each_counted():
    model = known({}, recurrent={"again": jm.Recurrent("1", jm.Weibull(), column="again")})
    times = model.arrays(VISITS.assign(again=1)).recurrences[0]
    assert (times == 1).sum() == 2


def test_a_visits_trials_come_before_its_patients():
    found = yes_or_no(jm.Binomial("n")).arrays(VISITS.assign(n=[9, None, 4]), PATIENTS.assign(n=3))
    assert_array_equal(found.visits[0].extra[0, :3], [9, 3, 4])


@pytest.mark.parametrize(
    ("code", "censored", "message"), [(0, 0, "distinct"), ("dead", 0, "all text"), (1, [], "means")]
)
def test_simulated_statuses_must_be_distinct(code, censored, message):
    with pytest.raises(jm.ModelError, match=message):
        known({}, event={"code": code}, censored=censored).simulate(5, follow_up=1, visit_gap=1)


def test_simulated_tables_follow_the_patients():
    model = known({f"{ARM}[T.NA]": -2}, time_varying=["arm"], event={"code": True})
    changes = pl.DataFrame({"id": [0], "time": [0.5], "arm": ["NA"]})
    visits, patients = model.simulate(
        pd.DataFrame({"arm": ["IFN"] * 50}), follow_up=9, visit_gap=1, changes=changes
    )
    assert isinstance(visits, pd.DataFrame)
    assert set(patients.status) == {0, 1}


def test_one_simulated_table_holds_the_first_values(treated, folder):
    treated.save("model.json")
    (folder / "patients.csv").write_text("id,arm\n1,IFN\n2,IFN\n3,NA\n4,IFN\n")
    (folder / "changes.csv").write_text("id,time,arm\n1,0.001,NA\n4,0,NA\n")
    options = "--follow-up 0.01 --visit-gap 1 --no-entry-visit --changes changes.csv"
    run(f"simulate model.json patients.csv {options}").to_csv("one.csv", index=False)
    found = run("predict model.json one.csv --landmark 0.005 --horizons 1").risk
    assert_allclose(found, -np.expm1(-0.1 * np.exp([-2, 0, -2, -2])), atol=1e-9)


def test_labels_are_known_with_a_decimal_comma_or_an_apostrophe(folder):
    (folder / "visits.csv").write_text("id;dose;grade\n1;0,5;'++\n2;1.0;-\n")
    labels = {"dose": ["0.5", "1.0"], "grade": ["-", "++"]}
    table = open_readers([jm.Files(folder / "visits.csv")], Wanted("id", labels, []))[0].whole()
    assert table.to_pydict() == {"id": ["1", "2"], "dose": ["0.5", "1.0"], "grade": ["++", "-"]}


def test_a_column_has_one_type_in_both_files(folder):
    paths = [folder / "visits.csv", folder / "patients.csv"]
    for path, row in zip(paths, ("1,0.5,low,2", "1,1,0,2"), strict=True):
        path.write_text(f"id,code,dose,grade\n{row}\n")
    wanted = Wanted("id", {"grade": ["1", "2"]}, ["code", "dose", "grade"], ["code"])
    patients = read_typed(open_readers(list(map(jm.Files, paths)), wanted))[1]
    assert patients.to_pylist() == [{"id": "1", "grade": "2", "code": "1", "dose": "0"}]


def test_an_ignored_label_may_be_na(folder):
    known({}, long=jm.Long("test", "result", ignore=["NA"])).save("model.json")
    (folder / "visits.csv").write_text("id,time,test,result\n1,0,NA,140\n1,1,y,0.5\n")
    assert run("predict model.json visits.csv --landmark 2 --horizons 1").n_visits.item() == 1
