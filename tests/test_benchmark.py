"""The study of accuracy against speed. No test depends on how long anything takes."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.catalogue import CASES
from jaxjm.accuracy import candidates, trials
from jaxjm.cli import app
from tests.helpers import CALL, build, known_case, risks

STANDARD = cohorts.SCENARIOS["standard"]
QUICK = CALL | {"precisions": "float64", "seconds": np.inf, "progress": False}


@pytest.fixture(autouse=True)
def few_settings(monkeypatch):
    monkeypatch.setattr(trials, "STEADY_SECONDS", 0)
    monkeypatch.setattr(trials, "FILLING_SECONDS", 0)
    for name, rule in candidates.RULES.items():
        monkeypatch.setitem(candidates.RULES, name, rule._replace(settings=rule.settings[:3]))


@pytest.mark.slow
def test_the_errors_are_those_against_brute_force(standard, tables):
    visits, patients = tables
    study = standard.benchmark(*tables, rules=["plug-in", "gauss-hermite", "adaptive"], **QUICK)
    truth = [
        cohorts.true_risk(STANDARD, *own.to_numpy().T, p.trt, p.age, **CALL)
        for p in patients.itertuples()
        for own in [visits.query("id == @p.id and t <= 5")[["t", "y"]]]
    ]
    table = study.table.set_index(["rule", "setting"])
    for row, options in {
        ("plug-in", ""): {"method": "plug-in"},
        ("gauss-hermite", "nodes=3"): {"method": jm.GaussHermite(3)},
        ("adaptive", "tolerance=0.0001"): {},
    }.items():
        errors = np.abs(risks(standard, *tables, **options) - truth)
        found = table.loc[row, ["max_error", "mean_error"]].astype(float)
        assert_allclose(found, [errors.max(), errors.mean()], rtol=0, atol=2e-7)
    assert (study.n_patients, len(table)) == (40, 7)
    assert study.reference_error <= 1e-8
    assert (table.patients_per_second > 0).all()
    assert np.abs(risks(standard, *tables, **study.cheapest(1e-4)) - truth).max() <= 1e-4
    assert len(jm.plots.accuracy(study.table, ax=Figure().subplots()).get_legend().texts) == 3

    costs = [row | {"patients_per_second": row["max_error"]} for row in study._rows]
    assert replace(study, _rows=costs).cheapest(1) == {
        "method": jm.PlugIn(),
        "precision": "float64",
    }
    with pytest.raises(jm.ArgumentError, match="above the reference's own"):
        study.cheapest(0)
    with pytest.raises(jm.ArgumentError, match="No rule that was tried"):
        study.cheapest(2e-8)


def test_the_non_adaptive_rule_is_the_textbooks():
    """One effect, a constant hazard and one visit, so that the sum can be written out."""
    known = build(
        "y ~ 1",
        "1",
        beta={"Intercept": 0.5},
        effects={"covariance": [[2.0]]},
        rates={"intercept": -3, "shape": 1},
    )
    visits, name = pd.DataFrame({"id": [1], "t": 0.0, "y": 1.5}), "non-adaptive gauss-hermite"
    x, w = np.polynomial.hermite_e.hermegauss(5)
    marker = 0.5 + np.sqrt(2) * x
    survival = np.exp(-np.outer([5, 6, 8, 10], np.exp(marker - 3)))
    sums = survival @ (w * np.exp(-2 * (1.5 - marker) ** 2))
    expected = np.abs(1 - sums[1:] / sums[0] - risks(known, visits, tolerance=1e-8)).max()
    study = known.benchmark(visits, rules=name, **QUICK)
    assert study.table.set_index("setting").max_error["nodes=5"] == pytest.approx(
        expected, abs=1e-7
    )
    with pytest.raises(jm.ArgumentError, match="No rule"):  # predict does not offer this one
        study.cheapest(1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["standard", "competing_risks"])
def test_every_rule_runs_in_float32(name, monkeypatch):
    for key, rule in candidates.RULES.items():
        monkeypatch.setitem(candidates.RULES, key, rule._replace(settings=rule.settings[:1]))
    options = QUICK | {"precisions": "float32", "reference_tolerance": 1e-6}
    table = known_case(name).benchmark(*CASES[name].at_risk(4), **options).table.set_index("rule")
    assert list(table.index[table.note != ""]) == ["laplace"] * (name == "competing_risks")
    assert table.max_error["nuts"] < 0.1 and table.max_error["adaptive"] < 0.01


def test_a_rule_that_is_too_slow_says_so(standard, tables):
    table = standard.benchmark(*tables, rules="gauss-hermite", **QUICK | {"seconds": 1e-9}).table
    assert table.note.tolist() == ["Skipped. It would take over 1e-09 s. Raise seconds."]
    assert table.max_error.isna().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rules": ["laplac"]}, "Did you mean 'laplace'"),
        ({"rules": []}, "rules has"),
        ({"precisions": "float16"}, "precisions has 'float16'"),
        ({"sample": 0}, "sample must be"),
        ({"seconds": 0}, "seconds must be"),
        ({"landmark": 50}, "No patient is at risk"),
    ],
)
def test_wrong_options_are_refused(standard, tables, options, message):
    with pytest.raises(jm.InputError, match=message):
        standard.benchmark(*tables, **QUICK | options)


def test_the_command(standard, tables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    standard.save("model.json")
    tables[0].merge(tables[1]).to_csv("visits.csv")
    options = "--landmark 5 --horizons 1,3,5 --rule adaptive --precision float64 --sample 20"
    result = CliRunner().invoke(
        app, f"benchmark model.json visits.csv {options} --seconds inf --plot plot.png"
    )
    assert len(pd.read_csv(io.StringIO(result.stdout))) == 3
    assert "On 20 patients" in result.stderr
    assert "The cheapest rule within 0.0001 is tolerance=" in result.stderr
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
