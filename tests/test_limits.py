"""Each stated limit holds, and neither a formula nor a model file can run code."""

import json
import os
import pickle
import threading
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxjm as jm
from jaxjm import storage
from jaxjm.design.layout import make_design
from jaxjm.design.memory import Learnt
from jaxjm.design.records import code_study
from jaxjm.errors import checked_times
from tests.helpers import SAVED, build

OLDEST = SAVED / "version_1.json"
TOML = '[markers.y]\nformula = "y ~ t"\n[events.death]\nformula = "value(y)"\n'
needs_pipes = pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")


def model(terms="t", random="1", event="value(y)", strata=None, baseline=None, **options):
    events = {"death": jm.Event(event, baseline or jm.Weibull(), strata=strata)}
    return jm.JointModel({"y": jm.Marker(f"y ~ {terms}", random)}, events, time="t", **options)


def design(*arguments, **options):
    return make_design(model(*arguments, **options), Learnt())


def names(n, operator="+"):
    return operator.join(f"x{k}" for k in range(n))


def levels(name, n):
    return f"C({name}, levels={list(range(n))})"


def record(n, **columns):
    """A patient with that many visits in the first year, and another with one."""
    return pd.DataFrame(
        {"id": [7] * n + [8], "t": np.append(np.linspace(0.1, 1, n), 0), "y": 0.5, **columns}
    )


def knotted(n):
    spline = f"bs(t, knots={list(range(1, n + 1))}, degree=0, lower_bound=0, upper_bound=99)"
    return design(spline)


def with_learnt_levels(n):
    coefficients = {"value(y)": 1} | {f"arm[T.a{k:03}]": 0 for k in range(1, n)}
    table = record(n - 1).assign(id=range(n), arm=[f"a{k:03}" for k in range(n)])
    return build(event="arm + value(y)", gamma=coefficients, data=table)


def with_markers(n):
    others = {f"y{k}": jm.Marker("z ~ 1", "0") for k in range(n - 1)}
    return jm.JointModel({"y": jm.Marker("y ~ 1"), **others}, {"death": jm.Event("1")})


def with_events(n):
    return jm.JointModel({"y": jm.Marker("y ~ 1")}, {f"e{k}": jm.Event("1") for k in range(n)})


def with_terms(n):
    """The square has 4,950, and the intercept is another."""
    return model(f"({names(99)})**2" + "".join(f"+z{k}" for k in range(n - 4951)))


def with_columns(n):
    """The product spans 9,900, and the event has two."""
    return design(f"{levels('a', 99)}:{levels('b', 100)} + {names(n - 9902)}")


def with_parameters(n):
    """The strata have 99,900, and the intercept, sigma, the variance and the association four."""
    baseline = jm.PiecewiseConstant(range(1, 100))
    return design(names(n - 99_904), strata=levels("site", 999), baseline=baseline)


LIMITS = {
    "markers": (200, with_markers),
    "events": (200, with_events),
    "random terms": (30, lambda n: model(random=names(n - 1))),
    "random columns": (30, lambda n: design(random=levels("a", n))),
    "frailties": (
        30,
        lambda n: design(
            random=levels("a", n - 1), recurrent={"visit": jm.Recurrent("1", frailty=True)}
        ),
    ),
    "states": (10_000, jm.Discrete),
    "columns": (10_000, with_columns),
    "parameters": (100_000, with_parameters),
    "learnt levels": (500, with_learnt_levels),
    "ordinal levels": (100, lambda n: jm.Ordinal(list(range(n)))),
    "cuts": (200, lambda n: jm.PiecewiseConstant(range(1, n + 1))),
    "pieces": (30, jm.Spline),
    "characters": (10_000, lambda n: model(event="a" * n)),
    "characters of strata": (10_000, lambda n: model(strata="a" * n)),
    "terms": (5_000, with_terms),
    "factors": (10, lambda n: design(":".join(levels(f"x{k}", 2) for k in range(n)))),
    "degree": (10, lambda n: model(f"poly(t, {n})")),
    "df": (50, lambda n: model(f"ns(t, df={n})")),
    "knots": (50, knotted),
    "visits": (1_000_000, lambda n: build().arrays(record(n))),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_can_be_reached_and_not_passed(name):
    most, make = LIMITS[name]
    make(most)
    with pytest.raises(jm.InputError, match=rf"(limit of|to|most) {most:,}\b"):
        make(most + 1)


@pytest.mark.parametrize(
    ("terms", "limit"),
    [
        (f"({names(20)})**20", "200,000 products"),
        (f"({names(20)})^20", "200,000 products"),
        (f"(({names(20)})**3)**2", "200,000 products"),
        ("t**1000000000000", "200,000 products"),
        (f"({names(500)}):({names(500)})", "200,000 products"),
        (names(60, "*"), "10 factors"),
        (names(60, "/"), "10 factors"),
        (":".join(f"(a{k} + b{k} + c{k})" for k in range(30)), "5,000 terms"),
        (":".join(levels(f"x{k}", 100) for k in range(8)), "10,000 columns"),
        (":".join(f"poly(x{k}, 10, raw=True)" for k in range(10)), "10,000 columns"),
    ],
    ids=lambda text: text[:20],
)
def test_a_short_formula_is_stopped_before_it_explodes(terms, limit):
    with pytest.raises(jm.ModelError, match=f"past the limit of {limit}"):
        design(terms)


def test_formulas_share_the_columns_and_the_random_effects():
    square = f"({names(99)})**2"
    with pytest.raises(jm.ModelError, match="10,000 columns"):
        jm.JointModel({"y": jm.Marker("y ~ t")}, {k: jm.Event(square) for k in "abc"})
    with pytest.raises(jm.ModelError, match="30 random effects"):
        design(random=":".join(levels(f"x{k}", 100) for k in range(8)))


@pytest.mark.parametrize("part", ["terms", "strata"])
@pytest.mark.parametrize("inner", ["-" * 9000 + "a", "+".join("a" * 4000)], ids=["signs", "sum"])
def test_an_expression_that_is_too_deep_is_an_error(part, inner):
    with pytest.raises(jm.ModelError, match="Cannot"):
        design(**{part: f"C({inner})"})


def test_a_long_record_is_refused_by_name_but_only_up_to_the_landmark():
    visits = record(1_000_001)
    with pytest.raises(jm.DataError, match=r"1,000,000 per patient for 1 patient \(id 7\)"):
        build().predict(visits, landmark=1, horizons=1)
    assert build().predict(visits, landmark=0.1, horizons=1).n_visits.tolist() == [1, 1]


def test_recurrences_and_changes_count_as_visits():
    visits = record(1_000_001, y=np.nan, flare=1, dose=np.arange(1_000_002))
    visits.loc[0, "t"] = 0
    visits = pd.concat([visits, visits.iloc[[-2]].assign(t=2, dose=0)])
    recurrent = {"flare": jm.Recurrent("1", column="flare")}
    outcomes = {"event_time": "end", "status": "died"}
    for options in ({"recurrent": recurrent}, {"event": "dose", "time_varying": ["dose"]}):
        with pytest.raises(jm.DataError, match="1,000,000 per patient"):
            model(**options, **outcomes).fit(visits.assign(end=3, died=1))


@pytest.mark.parametrize(("verb", "options"), [("explain", {"landmark": 1}), ("risk_history", {})])
def test_what_scores_each_visit_again_takes_fewer(verb, options):
    with pytest.raises(jm.DataError, match=r"100,000 per patient in an? .*\(id 7\)"):
        getattr(build(), verb)(record(100_001), horizons=1, **options)


def test_horizons_are_counted_before_they_are_listed():
    assert len(checked_times("horizons", range(10_000))) == 10_000
    for horizons in (np.ones(10_001), range(10**12), np.broadcast_to(1.0, 10**12)):
        with pytest.raises(jm.ArgumentError, match="horizons are past the limit of 10,000"):
            build().predict(record(3), landmark=1, horizons=horizons)
    with pytest.raises(jm.ArgumentError, match="must be finite numbers"):
        build().predict(record(3), landmark=1, horizons=[1, [2, 3]])


@pytest.mark.parametrize(
    ("call", "most"),
    [
        (lambda: model().sample(None, chains=65), 64),
        (lambda: model().sample(None, chains=1, draws=100_001), 100_000),
        (lambda: model().sample(None, warmup=100_001), 100_000),
        (lambda: jm.GaussHermite(201), 200),
        (lambda: jm.MonteCarlo(2**22 + 1), 2**22),
        (lambda: build().simulate(10**8 + 1, follow_up=1, visit_gap=1), 10**8),
        (lambda: build().simulate(1, follow_up=2, visit_gap=1e-5), 100_000),
        (lambda: build().validate(record(3), landmark=list(range(101)), horizons=1), 100),
    ],
)
def test_options_have_limits(call, most):
    with pytest.raises(jm.ArgumentError, match=rf"(of|to) {most:,}\b"):
        call()


@pytest.mark.parametrize(("read", "size"), [(jm.load, 2**31), (jm.JointModel.from_toml, 2**20)])
def test_a_large_file_is_refused_unread(tmp_path, read, size):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(size + 1)
    with pytest.raises(jm.ModelError, match=f"large.*limit of {size // 2**20:,} MiB"):
        read(tmp_path / "large")


def test_a_toml_file_can_reach_its_limit(tmp_path):
    (tmp_path / "model.toml").write_bytes(TOML.encode().ljust(2**20, b"#"))
    assert list(jm.JointModel.from_toml(tmp_path / "model.toml").markers) == ["y"]


def test_whatever_is_saved_is_small_enough_to_load(posterior, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_JSON_BYTES", len(posterior.to_json()))
    posterior.save(tmp_path / "posterior.json")
    assert jm.load(tmp_path / "posterior.json").draws.equals(posterior.draws)
    monkeypatch.setattr(storage, "MAX_JSON_BYTES", storage.MAX_JSON_BYTES - 1)
    with pytest.raises(jm.ModelError, match="Use fewer draws"):
        posterior.save(tmp_path / "larger.json")
    assert not (tmp_path / "larger.json").exists()


def test_a_file_cannot_state_more_levels_than_can_be_learnt(tmp_path):
    with_learnt_levels(500).save(tmp_path / "model.json")
    saved = json.loads(jm.load(tmp_path / "model.json").to_json())
    saved["learnt"]["levels"]["arm"].append("z")
    (tmp_path / "model.json").write_text(json.dumps(saved))
    with pytest.raises(jm.ModelError, match="'arm' must be 1 to 500"):
        jm.load(tmp_path / "model.json")


@pytest.mark.parametrize("read", [jm.load, jm.JointModel.from_toml])
def test_a_folder_is_not_a_model_file(tmp_path, read):
    with pytest.raises(jm.ModelError, match="is a folder"):
        read(tmp_path)


def through_a_pipe(path, read, content):
    def write():
        with suppress(BrokenPipeError):
            path.write_bytes(content)

    os.mkfifo(path)
    threading.Thread(target=write, daemon=True).start()
    return read(path)


@needs_pipes
def test_a_pipe_is_read_up_to_the_limit(tmp_path):
    loaded = through_a_pipe(tmp_path / "short", jm.load, OLDEST.read_bytes())
    assert loaded.parameters == jm.load(OLDEST).parameters
    with pytest.raises(jm.ModelError, match="limit of 1 MiB"):
        through_a_pipe(tmp_path / "long", jm.JointModel.from_toml, b"#" * 2**22)


def test_too_many_absolute_times_are_refused_before_they_are_listed(standard, tables):
    with pytest.raises(jm.ArgumentError, match="times are past the limit of 10,000"):
        standard.predict(*tables, landmark=0, times=range(10**12))


def test_arrays_with_too_many_visits_are_refused(standard):
    times = np.zeros((2, 1_000_001))
    visits = jm.kernels.Visits(times, times, np.array([[False], [True]]) | (times > 0))
    patients = jm.kernels.Patients(np.zeros((2, 2)), (visits,))
    with pytest.raises(jm.ArgumentError, match=r"limit of 1,000,000 per patient in row 1\."):
        jm.score(standard.kernel_model, patients, 5, [1])


@pytest.mark.parametrize(
    "line",
    [
        "a" + ".a" * 100_000 + " = 1",
        "a" + " . 'a'.\"\\t\"" * 50_000 + " = 1",
        "a = " + "[" * 100_000,
        "censored = " + "9" * 5000,
        "censored = nan",
        "random_effects = {type = 'multivariate-t', df = " + "9" * 400 + "}",
        "random_effects = {type = 'discrete', n_states = 1000000000}",
        "time = 2020-01-01",
    ],
    ids=lambda line: line[:30],
)
def test_odd_toml_is_an_error(tmp_path, line):
    (tmp_path / "model.toml").write_text(f"{line}\n{TOML}")
    with pytest.raises(jm.ModelError, match="not a valid TOML model"):
        jm.JointModel.from_toml(tmp_path / "model.toml")


# Each would make a file in the working directory, were it run as Python.
CODE = [
    "open('made', 'w')",
    "__import__('pathlib').Path('made').touch()",
    "{exec(\"open('made', 'w')\")}",
    "I(t + (x := open('made', 'w')))",
    "I(f\"{open('made', 'w')}\")",
    "log(t, *[open('made', 'w')])",
    "poly(t, **{'degree': open('made', 'w')})",
    "value(y, lag=open('made', 'w'))",
    "C(open('made', 'w'))",
    "C(arm, levels=[open('made', 'w')])",
    "C(arm), open('made', 'w')",
    "t ** open('made', 'w')",
    "a`), open('made', 'w'), C(`a",
]
PLACES = {
    "response": ("markers", "y", "formula"),
    "fixed": ("markers", "y", "formula"),
    "random": ("markers", "y", "random"),
    "event": ("events", "death", "formula"),
    "strata": ("events", "death", "strata"),
    "covariance_by": ("random_effects", "covariance_by"),
    "mean_by": ("random_effects", "mean_by"),
}


def file_with(place, code):
    saved = json.loads(OLDEST.read_text())
    *owners, key = PLACES[place]
    part = saved["model"]
    for owner in owners:
        part = part[owner]
    part[key] = {"response": f"{code} ~ t", "fixed": f"y ~ {code}"}.get(place, code)
    return saved


def as_toml(value):
    if not isinstance(value, dict):
        return json.dumps(value)
    return "{" + ", ".join(f"{key} = {as_toml(x)}" for key, x in value.items()) + "}"


def study_from_toml(stated):
    Path("model.toml").write_text("\n".join(f"{k} = {as_toml(x)}" for k, x in stated.items()))
    table = record(3, age=[50, 50, 50, 60], arm=[*"aaab"], time=2, status=1)
    return code_study(jm.JointModel.from_toml("model.toml"), table, None)


def test_no_text_in_a_model_file_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study_from_toml(file_with("event", "value(y)")["model"])
    for place, code in product(PLACES, CODE):
        saved = file_with(place, code)
        Path("model.json").write_text(json.dumps(saved))
        with pytest.raises(jm.ModelError, match=r"model\.json"):
            jm.load("model.json")
        with pytest.raises(jm.InputError):  # as strata, code may pass for a column's name
            study_from_toml(saved["model"])
        assert not Path("made").exists(), (place, code)


def test_code_in_backticks_is_only_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "open('made', 'w')"
    build(event=f"`{code}` + value(y)", gamma={code: 1, "value(y)": 1}).save("model.json")
    covariates = jm.load("model.json").arrays(record(1, **{code: [3, 4]})).covariates
    assert covariates.tolist() == [[3], [4]]
    assert not Path("made").exists()


class MakesAFile:
    def __reduce__(self):
        return open, ("made", "w")


@pytest.mark.parametrize("read", [jm.load, jm.JointModel.from_toml])
@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_a_pickle_is_not_opened(tmp_path, monkeypatch, read, protocol):
    monkeypatch.chdir(tmp_path)
    Path("model.pkl").write_bytes(pickle.dumps(MakesAFile(), protocol))
    with pytest.raises(jm.ModelError, match=r"model\.pkl"):
        read("model.pkl")
    assert not Path("made").exists()
