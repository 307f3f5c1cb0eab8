"""`jaxjm fit` and `jaxjm simulate`."""

import io
import json
import re
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxjm as jm
from benchmarks import cohorts
from jaxjm.design.formulas import parse
from tests.helpers import assert_same_fit, build, estimates
from tests.test_cli import FORMS, run

TOML = """
time = "t"
event_time = "time"
status = "status"

[markers.y]
formula = "y ~ t + t:trt"
random = "1 + t"

[events.death]
formula = "trt + age + value(y)"
baseline = "weibull"
"""
FIT = "fit model.toml visits.csv patients.csv"
SIMULATE = "simulate fit.json patients.csv --follow-up 4,14 --visit-gap 2 --irregularity 1 --seed 3"


@pytest.fixture(autouse=True)
def files(trial, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.toml").write_text(TOML)
    trial[0].to_csv("visits.csv", index=False)
    trial[1].to_csv("patients.csv", index=False)


def test_it_saves_the_python_calls_fit_and_prints_its_summary(fitted):
    result = run(f"{FIT} -o fit.json")
    assert_same_fit(jm.load("fit.json"), fitted, within=1e-9)
    assert result.stdout == f"{fitted.summary()}\n"
    piped = run(FIT)
    assert json.loads(piped.stdout) == json.loads(Path("fit.json").read_text())
    assert result.stdout in piped.stderr


@pytest.mark.parametrize("form", [form for form in FORMS if "landmark" not in form])
def test_files_as_people_save_them(trial, form):
    trial[1].assign(trt=trial[1].trt.map({0: "a", 1: "b"})).to_csv("patients.csv", index=False)
    expected = run(FIT).stdout
    for path in map(Path, ("visits.csv", "patients.csv")):
        path.write_bytes(FORMS[form](path.read_text()).encode())
    assert run(FIT).stdout == expected
    assert "trt[T.b]" in expected


def test_options_troubles_and_numbered_levels(trial):
    Path("model.toml").write_text(TOML.replace("trt", "C(trt)"))
    patients = trial[1].assign(w=0.5 + trial[1].id % 2, age=1)
    patients.to_parquet("patients.parquet")
    patients.to_csv("patients.csv", index=False)
    with Path("visits.csv").open("a") as file:
        file.write("0,99,1\n")
    options = "--weights w --drop-late-visits -o fit.json"
    for command in (FIT, FIT.replace("patients.csv", "patients.parquet")):
        result = run(f"{command} {options}")
        assert (
            "Warning: The fit did not converge. The data cannot tell 'death: age'" in result.stderr
        )
        assert "Sandwich" in result.stdout
        assert "death: C(trt)[T.1]" in estimates(jm.load("fit.json"))


def test_codes_that_are_equal_as_numbers_stay_apart(trial):
    Path("model.toml").write_text(TOML.replace("trt", "C(trt)"))
    trial[1].assign(trt=trial[1].trt.map({0: "250.1", 1: "250.10"})).to_csv("patients.csv")
    assert "C(trt)[T.250.10]" in run(f"{FIT} -o fit.json").stdout
    run(f"{SIMULATE} -o out.parquet")
    assert set(pd.read_parquet("out.parquet").columns) == {"", *trial[0], *trial[1]}


def test_a_toml_model_has_every_choice():
    text = TOML.replace('"weibull"', '{type = "piecewise-constant", cuts = [2, 4]}')
    Path("model.toml").write_text('random_effects = {type = "discrete", n_states = 2}' + text)
    expected = cohorts.model(jm.PiecewiseConstant([2, 4]), random_effects=jm.Discrete(2))
    assert jm.JointModel.from_toml("model.toml") == expected
    Path("model.toml").write_text("\ufeff" + TOML.replace('baseline = "weibull"', ""))
    assert jm.JointModel.from_toml("model.toml") == cohorts.model(jm.Spline())


def test_columns_are_found_before_anything_is_learnt():
    formula = parse("log(a) ~ ns(b, df=2):C(c) + I(scale(`d e`) * np.exp(f.g)) + value(h) + i")
    assert sorted(s.name for s in formula.sources()) == ["b", "c", "d e", "f.g", "i"]


@pytest.mark.parametrize(
    ("old", "new", "flags", "message"),
    [
        ("random =", "radnom =", "", "unknown field `radnom`"),
        ('"weibull"', '"cox"', "", "Invalid value 'cox'"),
        ("[markers.y]", "[markers.y", "", "not a valid TOML model"),
        ("value(y)", "value(z)", "", "model.toml.*names no marker"),
        ("+ age", "+ eval(age)", "", "eval is not a known"),
        ("age", "aeg", "", "no column 'aeg'|column 'aeg'.*Did you mean 'age'"),
        ("", "", "-o fit.csv", "must end in .json"),
        ("", "", "-o model.toml", "one of the inputs"),
    ],
)
def test_errors_are_one_line(old, new, flags, message):
    Path("model.toml").write_text(TOML.replace(old, new))
    result = run(f"{FIT} {flags}")
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.fullmatch(f"Error: .*({message}).*\n", result.stderr)


def test_simulate_gives_the_python_calls_tables_which_fit_reads(trial, fitted):
    fitted.save("fit.json")
    options = {"follow_up": (4, 14), "visit_gap": 2, "irregularity": 1, "seed": 3}
    visits, patients = fitted.simulate(trial[1], entry_visit=False, **options)
    run(f"{SIMULATE} --no-entry-visit -o v.parquet --patients-output p.csv")
    assert_array_equal(pd.read_parquet("v.parquet").y, visits.y)
    assert_allclose(pd.read_csv("p.csv")[patients.columns], patients)
    run(f"{SIMULATE} --no-entry-visit -o both.csv")
    assert pd.read_csv("both.csv").t.isna().sum() == 400 - visits.id.nunique() > 0
    run("fit model.toml both.csv -o again.json")
    assert_same_fit(jm.load("again.json"), cohorts.model().fit(visits, patients), within=1e-6)
    assert "or outputs" in run(f"{SIMULATE} -o same.csv --patients-output same.csv").stderr


def test_simulate_without_covariates():
    build().save("fit.json")
    printed = run("simulate fit.json -n 3 --follow-up 0.001 --visit-times 0").stdout
    table = pd.read_csv(io.StringIO(printed))
    assert list(table.columns) == ["id", "event_time", "status", "t", "y"]
    assert table.id.tolist() == [0, 1, 2]
    assert "either a PATIENTS file or --count" in run("simulate fit.json").stderr


def test_predict_with_uncertainty_is_the_python_call(fitted, trial):
    fitted.save("fit.json")
    options = "--landmark 9 --horizons 1,3,5 --uncertainty --level 0.8"
    found = pd.read_csv(
        io.StringIO(run(f"predict fit.json visits.csv patients.csv {options}").stdout)
    )
    expected = fitted.predict(*trial, landmark=9, horizons=[1, 3, 5], uncertainty=True, level=0.8)
    assert_allclose(found[["risk", "lower", "upper"]], expected[["risk", "lower", "upper"]])


@pytest.mark.parametrize(
    ("options", "message"),
    [("--draws 50", "--draws needs --sample"), ("--sample --robust", "--robust does not apply")],
)
def test_options_of_the_other_method_are_refused(options, message):
    result = run(f"{FIT} {options}")
    assert result.exit_code
    assert message in result.stderr
