"""The plots draw their tables' numbers, and the commands that explain and evaluate."""

import io
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import jaxjm as jm
from jaxjm import plots, report
from tests.helpers import CALL, build, risks
from tests.test_cli import run

ODD = r"<script>alert(1)</script> $\frac$ &amp;"


def drawn(plot, *arguments, **options):
    """The points of each line, once the figure has rendered."""
    ax = Figure((3, 2), dpi=40).subplots()
    assert plot(*arguments, ax=ax, **options) is ax
    ax.figure.savefig(io.BytesIO(), format="raw")
    return [np.asarray(line.get_xydata()) for own in ax.figure.axes for line in own.lines]


def has(lines, values, axis=1):
    values = np.asarray(values, float)
    return any(len(x) == len(values) and np.allclose(x[:, axis], values) for x in lines)


def test_the_main_plot(standard, tables):
    visits, patients = tables
    own = visits[(visits.id == patients.id[3]) & (visits.t <= 5)]
    lines = drawn(plots.patient, standard, *tables, id=patients.id[3], landmark=5, horizon=5)
    assert has(lines, own.t, 0) and has(lines, own.y) and has(lines, [5, 5], 0)
    assert_allclose(lines[-1][[0, -1]], [[5, 0], [10, risks(standard, *tables)[3, -1]]], atol=1e-4)
    with pytest.raises(jm.ArgumentError, match="Choose one with id="):
        plots.patient(standard, *tables, landmark=5, horizon=5)
    with pytest.raises(jm.DataError, match="No patient has the id 'x'"):
        plots.patient(standard, *tables, id="x", landmark=5, horizon=5)


def test_an_explanations_plots(standard, tables):
    found, first = standard.explain(*tables, **CALL), tables[1].id[0]
    row = found.evidence.merge(found.sensitivity).merge(found.timing).iloc[2]
    own = found.influence[(found.influence.id == first) & (found.influence.horizon == 5)]
    expected = {
        "evidence": row[["population", "survival_only", "markers_only", "risk", "plug_in"]],
        "sensitivity": row[["narrower", "wider", "heavier_tails", "finer_rule"]] - row.risk,
        "timing": row[["since_last_visit", "longest_gap", "past_last_visit", "past_follow_up"]],
        "effects": (found.effects["mean"] / found.effects.prior_sd)[:2],
        "correlations": found.correlations.correlation[:1],
        "influence": own.visit_time,
    }
    for name, values in expected.items():
        plot, table = getattr(plots, name), getattr(found, name)
        assert has(drawn(plot, table, id=first), values, 0), name
        assert drawn(plot, table)
    medians = found.effects.groupby("effect").variance_removed.median()
    boxes = drawn(plots.effects, found.effects.sort_values("effect"))
    assert all(has(boxes, [x, x], 0) for x in medians)
    with pytest.raises(jm.ArgumentError, match="No row has horizon=2"):
        plots.evidence(found.evidence, horizon=2)
    with pytest.raises(jm.ArgumentError, match="takes a table"):
        plots.evidence(found)


def test_the_other_plots(standard, trial):
    one = trial[0][trial[0].id == 0], trial[1][:1].assign(time=30)
    checks, validation = standard.check(*trial), standard.validate(*trial, landmark=5, horizons=3)
    shortcuts = standard.shortcuts(*one, step=1, which="grid", **CALL)
    expected = {
        "forecast": (standard.forecast(*one, **CALL), "latent"),
        "risk_curve": (standard.predict(*one, **CALL), "risk"),
        "risk_history": (standard.risk_history(*one, horizons=3), "risk"),
        "residuals": (checks.residuals[~checks.residuals.outlier], "residual"),
        "variogram": (checks.variogram, "semivariance"),
        "roc": (validation.roc(), "sensitivity"),
        "calibration": (validation.calibration(), "estimate"),
        "net_benefit": (validation.net_benefit(), "estimate"),
        "metric": (validation.metrics()[:1], "estimate"),
        "next_measurement": (
            standard.next_measurement(*one, delays=[0, 1], **CALL)[::3],
            "variance_removed",
        ),
    }
    for name, (table, column) in expected.items():
        assert has(drawn(getattr(plots, name), table), table[column]), name
    assert has(
        drawn(plots.comparison, shortcuts, horizon=5, comparison="grid"),
        shortcuts.difference[-1:],
        0,
    )
    assert has(
        drawn(plots.visit_intensity, checks.visit_intensity), checks.visit_intensity.rate_ratio, 0
    )
    assert has(
        drawn(plots.martingale, checks.events, trial[1][["id", "age"]][::-1]), trial[1].age, 0
    )
    unseen = standard.validate(*trial, landmark=50, horizons=3)
    for name in ("roc", "calibration", "net_benefit"):
        assert has(
            drawn(getattr(plots, name), getattr(unseen, name)()),
            [0, 0] if name == "net_benefit" else [0, 1],
        )
    steps = drawn(plots.cox_snell, checks.events)[-1]
    assert_allclose(*steps[steps[:, 0] < 1].T, atol=0.2)
    with pytest.raises(jm.ArgumentError, match="past the limit"):
        plots.risk_curve(standard.predict(*trial, **CALL))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_keeps_ids_and_labels_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = build(event_time="T", status="dead")
    parameters = plain.parameters | {"events": {ODD: plain.parameters["events"]["death"]}}
    events = {ODD: plain.model.events["death"]}
    known = jm.JointModel(plain.model.markers, events, time="t", event_time="T", status="dead")
    known.with_parameters(parameters).save("model.json")
    visits = pd.DataFrame({"id": [ODD, "7"], "t": [1.0, 0], "y": [0.5, 2]})
    patients = pd.DataFrame({"id": [ODD, "007", "7"], "T": [9, 9, 1], "dead": [0, 0, 1]})
    visits.to_csv("visits.csv", index=False), patients.to_csv("patients.csv", index=False)
    command = [
        "explain",
        "model.json",
        "visits.csv",
        "patients.csv",
        "--landmark=5",
        "--horizons=1,3,5",
    ]
    assert run([*command, "--id", ODD, "--id=7", "-o", "report.html"]).exit_code == 0
    page = Page(Path("report.html").read_text())
    assert "script" not in page.tags and {f"id {ODD}", ODD, "id 7"} <= set(page.texts)
    assert len(page.sources) == 7 and all(x.startswith("data:image/png") for x in page.sources)
    assert f"{risks(plain, visits, patients)[0, 2]:.4g}" in page.texts
    assert "There is no risk to explain: event_by_landmark." in page.texts
    assert "No patient has the id '8'" in run([*command, "--id=8"]).stderr


def test_the_report_on_a_cohort_goes_on_to_its_highest_risks(
    standard, tables, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "SHOWN_OF_COHORT", 2)  # each patient's figures take a while
    standard.save("model.json")
    tables[0].to_parquet("visits.parquet"), tables[1].to_parquet("patients.parquet")
    command = "explain model.json visits.parquet patients.parquet --horizons 1,3,5 --landmark"
    page = Page(run(f"{command} 5").stdout)
    highest = tables[1].id.to_numpy()[np.argsort(-risks(standard, *tables)[:, -1])[:2]]
    assert "The cohort of 40 patients" in page.texts
    assert [x for x in page.texts if x.startswith("id ")] == [f"id {x}" for x in highest]
    assert len(page.sources) == 6 + 2 * 7

    tables[1].assign(time=1.0, status=1).to_parquet("patients.parquet")
    page = Page(run(f"{command} 5").stdout)
    assert "event_by_landmark" in page.texts
    assert not any(x.startswith("id ") for x in page.texts)


def test_the_command_evaluates_as_python_does(standard, trial, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    standard.save("model.json")
    trial[0].to_parquet("visits.parquet"), trial[1].to_parquet("patients.parquet")
    files = "model.json visits.parquet patients.parquet --landmark 5 --horizons 1,3,5"

    def table(options=""):
        return pd.read_csv(io.StringIO(run(f"evaluate {files} {options}").stdout))

    assert_allclose(table().estimate, standard.evaluate(*trial, **CALL).estimate)
    expected = standard.evaluate(*trial, censoring="kaplan-meier", **CALL)
    assert_allclose(table("--censoring kaplan-meier").estimate, expected.estimate)
    run(f"predict {files} -o risks.csv")
    expected = standard.validate(*trial, risks=standard.predict(*trial, **CALL), **CALL)
    found = table("--risks risks.csv --table net-benefit --thresholds 0.1,0.3")
    assert_allclose(found.estimate, expected.net_benefit([0.1, 0.3]).estimate)
    assert "does not apply" in run(f"evaluate {files} --table roc --thresholds 0.1").stderr
