"""The manual's examples run, and give what it says. The guides go on from the tutorial's fit."""

import inspect
import re
import shlex
from functools import partialmethod
from pathlib import Path
from unittest.mock import create_autospec

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from typer.testing import CliRunner

import jaxjm as jm
from jaxjm.cli import app
from scripts.examples import blocks
from tests.brute_force import true_risk, weibull

DOCS = Path(__file__).parents[1] / "docs"

# An independent maximum-likelihood fit of the tutorial's model: estimates and standard errors.
PBC = {
    "bili: Intercept": (0.4925993, 0.05824739),
    "bili: year": (0.1847036, 0.01321837),
    "death: drug[T.placebo]": (0.037101, 0.1827866),
    "death: age": (0.06323036, 0.008692264),
    "death: value(bili)": (1.355667, 0.101317),
}
PBC_SIGMA, PBC_COVARIANCE = 0.3472856, np.array([[1.003525, 0.07662622], [0.07662622, 0.03218976]])
PBC_BASELINE = weibull(-7.995435 - 0.037101, np.exp(0.1111716))  # for D-penicillamine
PBC_LOG_LIKELIHOOD = -1892.2709 + 140 * np.log(365.25 / 365.24)  # its year was shorter


def examples(page, language="python"):
    return blocks(DOCS / f"{page}.md", language)


def run(codes, names):
    for code in codes:
        exec(code, names)
    return names


def commands_in(page):
    for line in "".join(examples(page, "sh")).replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        assert program == "jaxjm"
        yield arguments


def invoke(arguments):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.output


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def tutorial_fit():
    return run(examples("tutorial")[:2], {"__name__": "__main__"})


@pytest.fixture
def names(tutorial_fit):
    return dict(tutorial_fit)


@pytest.fixture
def risks(names):
    """The tutorial's, at horizons 1, 3 and 5."""
    tables = names["visits"], names["patients"]
    return names["fit"].predict(*tables, landmark=5, horizons=[1, 3, 5])


def reference_risk(patient, visits, horizons):
    """By brute force, under the independent fit."""
    beta = np.array([PBC["bili: Intercept"][0], PBC["bili: year"][0]])
    alpha = PBC["death: value(bili)"][0]
    fixed = PBC["death: age"][0] * patient.age
    fixed += PBC["death: drug[T.placebo]"][0] * (patient.drug == "placebo")

    def line(t):
        return np.stack([np.ones_like(t), t], -1)

    def hazard(t):
        return PBC_BASELINE(t) * np.exp(fixed + alpha * line(t) @ beta)

    own = visits[(visits.id == patient.id) & (visits.year <= 5)]
    Z = line(own.year.to_numpy())
    record = Z, np.log(own.bili.to_numpy()) - Z @ beta, PBC_SIGMA
    return true_risk(PBC_COVARIANCE, [record], hazard, lambda t: alpha * line(t), 5, horizons)


def reference_metrics(patients, risk, end):
    """The AUC and Brier score, from their definitions."""
    died = (patients.status == 2).to_numpy()
    time = patients.years.to_numpy()
    followed = stats.ecdf(stats.CensoredData.right_censored(time, died)).sf
    is_case, is_control = died & (time <= end), time > end
    weight = (is_case | is_control) / followed.evaluate(np.minimum(time, end))
    outranks = (risk[is_case, None] > risk[is_control]).mean(1)
    return np.average(outranks, weights=weight[is_case]), np.mean(weight * (is_case - risk) ** 2)


def assert_shows(shown, printed):
    """The same words, and the same numbers but for rounding in their last place."""
    number = r"-?\d+\.\d+"
    assert re.sub(number, "#", " ".join(printed.split())).startswith(
        re.sub(number, "#", " ".join(shown.split()))
    )
    for mine, theirs in zip(re.findall(number, shown), re.findall(number, printed), strict=False):
        assert float(mine) == pytest.approx(float(theirs), abs=2 * 0.1 ** len(mine.split(".")[1]))


def test_the_tutorial(capsys):
    names, printed = {}, []
    for code in examples("tutorial"):
        run([code], names)
        printed.append(capsys.readouterr().out)
    for shown, own in zip(examples("tutorial", "text"), filter(None, printed), strict=True):
        assert_shows(shown, own)
    assert Path("tutorial.png").stat().st_size

    fit, visits, patients, risks = (names[x] for x in ("fit", "visits", "patients", "risks"))
    assert fit.log_likelihood == pytest.approx(PBC_LOG_LIKELIHOOD, abs=0.002)
    table = fit.summary().table
    for name, (estimate, error) in PBC.items():
        assert table.estimate[name] == pytest.approx(estimate, abs=0.02 * error)
        assert table.standard_error[name] == pytest.approx(error, rel=0.01)

    at_risk = patients[patients.years > 5]
    assert risks.dropna().id.unique().tolist() == at_risk.id.tolist()
    for patient in at_risk[::10].itertuples():
        expected = reference_risk(patient, visits, [1, 3, 5])
        assert_allclose(risks.risk[risks.id == patient.id], expected, atol=3e-4)
    unmeasured = reference_risk(patients.iloc[1], visits[:0], [5])
    assert_allclose(names["explanation"].evidence.survival_only, unmeasured, atol=3e-4)

    risk = risks[risks.horizon == 3].risk.dropna().to_numpy()
    metrics = fit.evaluate(visits, patients, landmark=5, horizons=[3], censoring="kaplan-meier")
    assert_allclose(metrics.estimate[:2], reference_metrics(at_risk, risk, 8), atol=2e-4)


@pytest.mark.slow
def test_the_readme():
    """`scripts/check-install` runs it in every CI run."""
    names = run(examples("../README"), {})
    association = names["fit"].summary().table.loc["death: value(y)"]
    assert abs(association.estimate - 1.2) < 3 * association.standard_error
    assert Path("patient.png").stat().st_size


def test_models(names, risks):
    stated = names["model"]
    run(examples("models"), names)
    assert names["model"] == stated
    assert_allclose(names["risks"].risk, risks.risk, atol=0.02)  # the same parameters, rounded
    assert names["known"].parameters == names["parameters"]


def test_simulation(names):
    run(examples("simulation"), names)
    first = names["new_visits"].query("year == 0")
    assert len(first) == len(names["new_patients"]) == 1000
    assert np.log(first.bili).mean() == pytest.approx(PBC["bili: Intercept"][0], abs=0.15)


def test_files(names, risks):
    run(examples("files"), names)
    for table in (names["risks"], pd.read_parquet("risks.parquet")):
        assert_allclose(table.risk, risks.risk[risks.horizon < 5], atol=2e-4)


def test_inputs(names, risks):
    run(examples("inputs"), names)
    expected = risks.query("horizon == 3")
    assert_allclose(names["risks"].risk, expected.risk.mask(expected.id == 2), atol=2e-4)
    assert names["risks"].reason[1] == "The column 'age' is missing"


def test_devices(names, risks):
    run(examples("devices"), names)
    assert_allclose(names["risks"].risk, risks.risk)
    assert names["scores"].risk.shape == (312, 1, 3)


@pytest.mark.slow
def test_kernels(names):
    run(examples("kernels"), names)
    assert np.isfinite(names["gradient"].events[0].association).all()
    assert names["scores"].settled.all()


@pytest.mark.parametrize(("page", "name"), [("events", "clinic"), ("command-line", "model")])
def test_a_toml_model_is_the_python_one(names, page, name):
    run(examples(page)[-1:], names)
    Path("model.toml").write_text(*examples(page, "toml"))
    assert jm.JointModel.from_toml("model.toml") == names[name]


@pytest.mark.slow
def test_markers(names):
    run(examples("markers"), names)
    fit = names["several"].fit(names["visits"], names["patients"])
    coefficients = fit.parameters["events"]["death"]["coefficients"]
    assert coefficients["value(bili)"] > 0 > coefficients["value(albumin)"]


@pytest.mark.slow
def test_events(names, risks):
    run(examples("events"), names)
    of_death = names["incidences"].query("event == 'death'").risk
    assert 0.05 < of_death.mean() < risks[risks.horizon == 5].risk.mean()


@pytest.mark.slow
def test_prediction(names):
    run(examples("prediction"), names)
    bounded = names["bounded"].dropna()
    assert len(bounded) == 202 and bounded.risk.between(bounded.lower, bounded.upper).all()
    assert_allclose(names["by_year_10"].time, 10)


@pytest.mark.slow
def test_accuracy(names, risks):
    run(examples("accuracy"), names)
    for name in ("quick", "fixed"):
        assert_allclose(names[name].risk, names["tight"].risk, atol=1e-3)
    assert_allclose(names["risks"].risk, risks.risk, atol=1.1e-3)


@pytest.mark.slow
def test_fitting(names):
    run(examples("fitting"), names)
    fitted, shrunk, own = (
        names[name].parameters["events"]["death"]["coefficients"]["value(bili)"]
        for name in ("fit", "shrunk", "own")
    )
    assert shrunk < fitted == pytest.approx(own, abs=0.05)
    assert names["test"].p_value < 1e-3


@pytest.mark.slow
def test_sampling(names):
    run(examples("sampling"), names)
    draws = jm.load("posterior.json").draws["death: value(bili)"]
    approximate = np.asarray(names["approximate"]["death: value(bili)"])
    for mean in (approximate.mean(), PBC["death: value(bili)"][0]):
        assert abs(mean - draws.mean()) < draws.std()


@pytest.mark.slow
def test_explaining(names):
    run(examples("explaining"), names)
    assert names["curve"].risk.is_monotonic_increasing
    assert names["both"].difference.abs().max() > 0.05


@pytest.mark.slow
def test_checking(names):
    run(examples("checking"), names)
    assert names["gains"].lower[0] > 0 and names["honest"].estimate[0] > 0.7


@pytest.fixture
def files(names):
    run(examples("command-line"), names)
    Path("model.toml").write_text(*examples("command-line", "toml"))


@pytest.mark.slow
def test_command_line(files, risks):
    for arguments in commands_in("command-line"):
        invoke(arguments)
        assert Path(arguments[arguments.index("-o") + 1]).stat().st_size
    assert_allclose(pd.read_csv("risks.csv").risk, risks.risk, atol=2e-4)


@pytest.mark.slow
def test_clusters(names, files, risks):
    from distributed import LocalCluster

    run(examples("clusters"), names)
    assert names["shared"].log_likelihood == pytest.approx(names["fit"].log_likelihood, abs=1e-3)
    with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster:
        for arguments in commands_in("clusters"):
            arguments[arguments.index("--scheduler") + 1] = cluster.scheduler_address
            invoke(arguments)
    assert_allclose(pd.read_parquet("risks.parquet").risk, risks.risk, atol=2e-4)


def run_our_side_of_the_r_tables(names):
    text = (DOCS / "from-r.md").read_text().split("## What differs")[0]
    cells = [row.split(" | ")[-1] for row in re.findall(r"^\| (?!To\b).*", text, re.MULTILINE)]
    markers = names["model"].markers
    names |= {"markers": markers, "events": {"death": jm.Event("value(bili)")}}
    assert len(cells) > 30
    for cell in cells:
        codes = re.findall("`(.+?)`", cell)
        assert codes
        yield from (eval(code, names) for code in codes)


def test_our_side_of_the_r_tables_is_in_the_api(names, monkeypatch):
    """The models are stated, and the calls that would compile are held to their signatures."""
    monkeypatch.setattr(jm.plots, "patient", create_autospec(jm.plots.patient))
    model = create_autospec(jm.JointModel, instance=True, markers=names["model"].markers)
    fit, posterior = (create_autospec(x, instance=True) for x in (jm.Fit, jm.Posterior))
    fit.validate.return_value = create_autospec(jm.Validation, instance=True)
    for part in run_our_side_of_the_r_tables(
        names | {"model": model, "fit": fit, "posterior": posterior}
    ):
        if isinstance(part, jm.Event):  # its formula is checked only in a model
            jm.JointModel(model.markers, {"death": part}, time="year")


def test_our_defaults_in_the_r_tables():
    text = (DOCS / "from-r.md").read_text()
    default = {k: x.default for k, x in inspect.signature(jm.JointModel.sample).parameters.items()}
    assert f"{default['chains']} chains of NUTS keep {default['draws']:,} each" in text
    assert f"in up to {jm.Event('age').baseline.pieces} pieces" in text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxjm.FitWarning")  # the chains are cut short
def test_our_side_of_the_r_tables_runs(names, monkeypatch):
    tables = names["visits"], names["patients"]
    monkeypatch.setattr(jm.JointModel, "sample", partialmethod(jm.JointModel.sample, draws=100))
    names["posterior"] = names["model"].sample(*tables)
    for part in run_our_side_of_the_r_tables(names):
        if isinstance(part, jm.Event):
            model = jm.JointModel(names["markers"], {"death": part}, time="year")
            with pytest.raises(jm.ModelError, match="parameters"):  # so not about the formula
                model.with_parameters({}, data=tables)


@pytest.mark.parametrize("page", sorted(x.stem for x in DOCS.glob("*.md")))
def test_no_example_is_left_out(page):
    languages = set(re.findall(r"^```(\w+)", (DOCS / f"{page}.md").read_text(), re.MULTILINE))
    assert languages <= {"python", "sh", "toml", "text"}
    if "python" in languages or any(x.startswith("jaxjm") for x in examples(page, "sh")):
        assert {f"test_{page.replace('-', '_')}", f"test_the_{page}"} & set(globals())
