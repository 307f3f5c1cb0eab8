import json
import pickle
import subprocess
import sys
from base64 import b64decode, b64encode
from dataclasses import replace

import msgspec
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import BSpline

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.catalogue import CASES
from jaxjm.fitting.result import Trouble
from tests.brute_force import one_marker, powers, whole_records
from tests.helpers import CALL, SAVED, build, risks


def learning_model(data):
    spline = [f"ns(t, df=2)[{k}]" for k in (1, 2)]
    return build(
        "y ~ ns(t, df=2) + scale(age)",
        event="arm + poly(age, 2) + value(y)",
        beta={"Intercept": 0.5, "scale(age)": 0.1 + 0.2, **dict.fromkeys(spline, 1 / 3)},
        gamma={"arm[T.b]": 0.5, "poly(age, 2)[1]": 9, "poly(age, 2)[2]": -3, "value(y)": 1},
        baseline=jm.PiecewiseConstant([3, 7]),
        rates={"log_rates": [-4, -3.5, -3]},
        data=data,
    )


@pytest.mark.slow
def test_a_new_process_gets_identical_risks_from_a_small_file(tmp_path):
    visits, patients = cohorts.at_risk(cohorts.SCENARIOS["standard"], 3000)
    patients["arm"] = patients.trt.map({0: "a", 1: "b"})
    predictor = learning_model((visits, patients))
    predictor.save(tmp_path / "model.json")
    new = visits.merge(patients[:5])
    new.to_parquet(tmp_path / "new.parquet")
    program = (
        "import jaxjm, pandas; jaxjm.load('model.json')"
        f".predict(pandas.read_parquet('new.parquet'), **{CALL}).to_parquet('out.parquet')"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_array_equal(
        pd.read_parquet(tmp_path / "out.parquet").risk, predictor.predict(new, **CALL).risk
    )
    assert (tmp_path / "model.json").stat().st_size < 2500


def test_discrete_effects_survive_saving(tmp_path):
    predictor = build(
        effects={"states": [[0, 0], [1, 0.1]], "masses": [0.3, 0.7]}, random_effects=jm.Discrete(2)
    )
    predictor.save(tmp_path / "model.json")
    loaded = jm.load(tmp_path / "model.json")
    assert (loaded.model, loaded.parameters) == (predictor.model, predictor.parameters)


def test_format_version_1_opens_whole(tables, tmp_path):
    predictor = jm.load(SAVED / "version_1.json")
    visits, patients = tables[0], tables[1][:3].assign(arm=["a", "b", "b"])
    truth = one_marker(
        visits,
        patients,
        # A linear B-spline on (0, 12) is t / 12, and the stored centre and scale are 50 and 10.
        lambda t, p: 0.5 + 1.2 * t / 12 + 0.3 * (p.age - 50) / 10,
        powers(0, 1),
        0.5,
        [[1, 0.05], [0.05, 0.04]],
        1.0,
        lambda t, p: np.exp(0.5 * (p.arm == "b") - 4 + (t > 3)),
        **CALL,
        knots=[3],
    )
    assert_allclose(
        risks(predictor, visits[visits.id.isin(patients.id)], patients), truth, atol=1e-4
    )
    predictor.save(tmp_path / "again.json")
    assert jm.load(tmp_path / "again.json").parameters == predictor.parameters


def test_a_saved_fit_is_the_same_in_a_new_process(trial, fitted, tmp_path):
    fitted.save(tmp_path / "fit.json")
    trial[0].merge(trial[1][:9]).to_parquet(tmp_path / "new.parquet")
    program = (
        "import jaxjm, pandas; fit = jaxjm.load('fit.json'); print(fit.summary());"
        f"fit.predict(pandas.read_parquet('new.parquet'), **{CALL}).to_parquet('out.parquet')"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, check=True, stdout=subprocess.PIPE
    )
    assert done.stdout.decode().splitlines() == str(fitted.summary()).splitlines()
    expected = fitted.predict(pd.read_parquet(tmp_path / "new.parquet"), **CALL)
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "out.parquet"), expected, check_exact=True
    )
    assert (tmp_path / "fit.json").stat().st_size < 8000
    assert pickle.loads(pickle.dumps(fitted)).standard_errors == fitted.standard_errors


def test_saved_troubles_name_no_patient(fitted, posterior):
    troubles = [Trouble("extreme_value", "A value is extreme.", ("patient-4711",))]
    for predictor, result in ((fitted, fitted.estimation), (posterior, posterior.sampling)):
        changed = msgspec.structs.replace(result, troubles=troubles)
        content = type(predictor)(predictor.design, predictor.parameters, changed).to_json()
        assert b"A value is extreme." in content and b"patient-4711" not in content


def test_format_version_2_opens_whole(trial, tmp_path):
    """The file is a fit to `trial`, under a spline of three pieces."""
    fit, saved = (
        jm.load(SAVED / "version_2.json"),
        json.loads((SAVED / "version_2.json").read_text()),
    )
    baseline = saved["parameters"]["events"]["death"]["baseline"]
    spline = BSpline(np.pad(baseline["knots"], 3, mode="edge"), baseline["coefficients"], 3)
    truth = whole_records(
        fit.parameters, *trial, baseline=lambda t: np.exp(spline(t)), knots=baseline["knots"]
    )
    assert fit.log_likelihood == pytest.approx(truth[0].sum(), abs=0.002)
    assert fit.converged
    assert_array_equal(fit.covariance, saved["estimation"]["covariance"])
    assert "400 patients" in str(fit.summary())
    late = fit.predict(*trial, landmark=5, times=trial[1].time.max() + 1).dropna(subset="risk")
    assert set(late.flag) == {"extrapolated"}
    saved["estimation"]["covariance"].pop()
    (tmp_path / "bad.json").write_text(json.dumps(saved))
    with pytest.raises(jm.ModelError, match="covariance must have 16 rows"):
        jm.load(tmp_path / "bad.json")


def test_format_version_3_opens_whole():
    """A fit with delayed entry and groups. `test_catalogue` scores the folder's other files."""
    case, path = CASES["combined_serial_groups"], SAVED / "version_3" / "fit.json"
    fit = jm.load(path)
    assert (fit.model, fit.converged) == (case.model, True)
    assert_array_equal(fit.covariance, json.loads(path.read_text())["estimation"]["covariance"])
    truth = replace(case, parameters=fit.parameters).true_log_likelihood(*case.simulate(100))
    assert fit.log_likelihood == pytest.approx(truth.sum(), abs=0.002)


@pytest.mark.parametrize("name", ["fit", "posterior"])
def test_format_version_4_opens_whole(name):
    """Both have conditional truncation, a start time and a training summary."""
    case, path = CASES["conditional_truncation"], SAVED / "version_4" / f"{name}.json"
    loaded, (visits, patients) = jm.load(path), case.simulate(100)
    assert json.loads(loaded.to_json()) | {"version": 4} == json.loads(path.read_text())
    assert loaded.model == case.model
    assert loaded.parameters["events"]["death"]["start_time"] == patients.entry.min()
    with pytest.raises(jm.DataError, match="'y' is too high"):
        loaded.arrays(visits.assign(y=visits.y + 10), patients)
    if name == "fit":
        truth = replace(case, parameters=loaded.parameters).true_log_likelihood(visits, patients)
        assert loaded.log_likelihood == pytest.approx(truth.sum(), abs=0.002)


SPLINE = "bs(t, degree=1)"


def edited(*path, value):
    def edit(text):
        node = content = json.loads(text)
        for key in path[:-1]:
            node = node[key]
        node[path[-1]] = value
        return json.dumps(content)

    return edit


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:200], "not a whole jaxjm model file"),
        (lambda text: "id,t,y", "not a whole jaxjm model file"),
        (edited("format", value="other"), "not a jaxjm model file"),
        (edited("version", value=99), "format version 99.*Upgrade"),
        (edited("model", "extra", value=1), "unknown field `extra`"),
        (edited("model", "markers", "y", "formula", value="y ~ eval('1')"), "eval is not a known"),
        (edited("parameters", "markers", "y", "sigma", value=-1), "must be positive"),
        (edited("learnt", "transforms", value={}), "has to learn"),
        (edited("learnt", "transforms", "markers.y", "scale(age)", value=[1]), r"scale\(age\)"),
        (edited("learnt", "transforms", "markers.y", SPLINE, value=[0, 6, 12]), "learns 2 number"),
        (edited("learnt", "transforms", "markers.y", SPLINE, value=[12, 0]), "in order"),
        (edited("learnt", "levels", "arm", value=[]), "levels"),
        (edited("learnt", "levels", "arm", value=["a", "a"]), "distinct labels"),
        (edited("learnt", "follow_up", value=-1), "follow_up is negative"),
        (edited("model", "events", "death", "code", value=10**400), "finite number or text"),
        (edited("parameters", "random_effects", "covariance", 0, 0, value=True), "numeric"),
        (edited("parameters", "markers", "y", "sigma", value=np.nan), "not a whole jaxjm"),
        (lambda text: text.replace("1.2", "[" * 10**5), "not a whole jaxjm"),
        (lambda text: text.replace("1.2", "[" * 99 + "]" * 99), "nested too deeply"),
    ],
)
def test_bad_files_get_clear_errors(tmp_path, spoil, message):
    (tmp_path / "bad.json").write_text(spoil((SAVED / "version_1.json").read_text()))
    with pytest.raises(jm.ModelError, match=f"bad.json.*{message}"):
        jm.load(tmp_path / "bad.json")


def with_a_fit(text):
    estimation = json.loads((SAVED / "version_2.json").read_text())["estimation"]
    return edited("estimation", value=estimation)(text)


def with_a_negative_sigma(text):
    draws = np.frombuffer(b64decode(json.loads(text)["sampling"]["draws"]), "<f8").copy()
    draws[3] *= -1
    return edited("sampling", "draws", value=b64encode(draws.tobytes()).decode())(text)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("fit", edited("estimation", "covariance", 0, 1, value=1), "symmetric"),
        ("fit", edited("estimation", "covariance", 0, 0, value=-1), "semidefinite"),
        ("fit", edited("estimation", "covariance", 0, 0, value=1e-9), "semidefinite"),
        ("fit", edited("estimation", "undetermined", value=["other"]), "Only parameters"),
        ("fit", edited("estimation", "rank", value=999), "rank"),
        ("fit", edited("estimation", "sizes", "patients", value=0), "counts of some patients"),
        ("fit", edited("estimation", "sizes", "events", value={}), "each of the model's events"),
        ("posterior", edited("sampling", "divergences", value=[1000]), "position of a draw"),
        ("posterior", edited("sampling", "warmup", value=-1), "counts of steps"),
        ("posterior", edited("parameters", "markers", "y", "sigma", value=1), "mean of its draws"),
        ("posterior", with_a_negative_sigma, r"draws of 'sigma\(y\)' must be positive"),
        ("posterior", with_a_fit, "both a fit and a posterior"),
    ],
)
def test_results_must_belong_to_their_model(tmp_path, name, spoil, message):
    (tmp_path / "bad.json").write_text(spoil((SAVED / "version_3" / f"{name}.json").read_text()))
    with pytest.raises(jm.ModelError, match=f"bad.json.*{message}"):
        jm.load(tmp_path / "bad.json")


def test_what_was_learnt_must_agree_with_the_formula(tmp_path):
    text = (SAVED / "version_1.json").read_text()
    (tmp_path / "bad.json").write_text(text.replace(SPLINE, "bs(t, degree=1, upper_bound=9)"))
    with pytest.raises(jm.ModelError, match=r"other bounds and knots, \[0.0, 12.0\]"):
        jm.load(tmp_path / "bad.json")
    text = (SAVED / "version_3" / "combined_discrete_long.json").read_text()
    text = edited("model", "markers", "y1", "family", "levels", value=None)(text)
    (tmp_path / "bad.json").write_text(edited("learnt", "levels", "y1 ~", value=[0, 1, 2])(text))
    with pytest.raises(jm.ModelError, match="needs two"):
        jm.load(tmp_path / "bad.json")


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    content = (SAVED / "version_1.json").read_bytes().rstrip()
    for end in range(len(content)):
        (tmp_path / "cut.json").write_bytes(content[:end])
        with pytest.raises(jm.ModelError, match="not a whole jaxjm model file"):
            jm.load(tmp_path / "cut.json")


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def fill_the_disk(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "model.json").write_text("earlier")
    monkeypatch.setattr("os.fsync", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        build().save(tmp_path / "model.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_a_predictor_can_be_sent_to_another_process(tables):
    visits, patients = tables[0], tables[1].assign(arm=["a", "b"] * 20)
    predictor = learning_model((visits, patients))
    copy = pickle.loads(pickle.dumps(predictor))
    assert_array_equal(risks(copy, visits, patients), risks(predictor, visits, patients))


def test_a_tilde_is_the_home_folder(standard, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    standard.save("~/model.json")
    assert (tmp_path / "model.json").exists()
    assert jm.load("~/model.json").parameters == standard.parameters
