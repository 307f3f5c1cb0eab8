"""Tables as users have them: reordered, incomplete, mistyped or partly corrupt."""

import tracemalloc
import uuid
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxjm as jm
from benchmarks import cohorts
from tests.helpers import CALL, build, risks

STANDARD, SPARSE = cohorts.SCENARIOS["standard"], cohorts.SCENARIOS["sparse"]
KINDS = {"pandas": lambda table: table, "polars": pl.from_pandas, "arrow": pa.table}


def same(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-12, equal_nan=False)


def changed(table, column, row, value):
    """A copy with one cell replaced."""
    values = table[column].astype(object if isinstance(value, str) else float)
    return table.assign(**{column: values.mask(np.arange(len(table)) == row, value)})


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_kind_of_table_comes_out(standard, tables, kind):
    visits, patients = tables
    given = [KINDS[kind](t) for t in (visits, changed(patients, "time", 1, 2.0))]
    result = standard.predict(*given, **CALL)
    assert type(result) is type(given[0])
    result = pa.table(result)
    assert result.column_names == [
        "id",
        "landmark",
        "horizon",
        "time",
        "event",
        "risk",
        "error",
        "n_visits",
        "flag",
    ]
    assert result["risk"].null_count == result["error"].null_count == 3
    first = result.to_pylist()[1]
    n_visits = ((visits.id == patients.id[0]) & (visits.t <= 5)).sum()
    assert [
        first[c] for c in ("id", "landmark", "horizon", "time", "event", "n_visits", "flag")
    ] == [patients.id[0], 5, 3, 8, "death", n_visits, ""]
    same(first["risk"], risks(standard, *tables)[0, 1])


@pytest.mark.parametrize("method", ["adaptive", "laplace", "quasi-monte-carlo"])
def test_singly_in_sevens_together_and_reversed(method):
    visits, patients = cohorts.at_risk(SPARSE, 21)

    def score(part):
        return risks(
            cohorts.predictor(SPARSE), visits[visits.id.isin(part.id)], part, method=method
        )

    whole = score(patients)
    for size in (1, 7):
        same(np.vstack([score(patients[k : k + size]) for k in range(0, 21, size)]), whole)
    same(score(patients[::-1])[::-1], whole)


def test_threads_and_batches_change_nothing(standard):
    visits, patients = cohorts.at_risk(STANDARD, 20_000)
    few = patients[::501]
    same(
        risks(standard, visits, patients)[::501],
        risks(standard, visits[visits.id.isin(few.id)], few),
    )


def test_tables_are_joined_on_id(standard, tables):
    visits, patients = (table.sample(frac=1, random_state=k) for k, table in enumerate(tables))
    result = standard.predict(visits, patients, **CALL)
    assert_array_equal(result.id[::3], patients.id)
    same(result.risk.to_numpy().reshape(-1, 3), risks(standard, *tables)[patients.index])


def test_one_long_history_pads_nobody_else(standard):
    n, rng = 150_000, np.random.default_rng(0)
    ids = np.append(np.repeat(np.arange(n), 3), np.full(2000, n))
    visits = pd.DataFrame(
        {"id": ids, "t": rng.uniform(0, 5, len(ids)), "y": rng.normal(1, 0.35, len(ids))}
    )
    patients = pd.DataFrame({"id": np.arange(n + 1), "trt": 0, "age": 50.0})
    truth = cohorts.settled_risk(STANDARD, visits, patients.iloc[-1], **CALL)
    tracemalloc.start()
    scored = risks(standard, visits, patients, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6  # padding everyone to 2,000 visits would take 4,800e6
    assert_allclose(scored[-1], truth, atol=1e-4)


@pytest.mark.parametrize("landmark", [0, 5])
def test_no_visit_or_only_one_at_zero(standard, landmark):
    visits = pd.DataFrame({"id": [2], "t": [0.0], "y": [1.5]})
    patients = pd.DataFrame({"id": [1, 2], "trt": [1, 0], "age": [60, 45]})
    truth = [
        cohorts.settled_risk(STANDARD, visits, p, landmark, [1, 3, 5])
        for p in patients.itertuples()
    ]
    result = standard.predict(visits, patients, landmark=landmark, horizons=[1, 3, 5])
    assert_allclose(result.risk, np.ravel(truth), atol=1e-4)
    assert result.n_visits.tolist() == [0, 0, 0, 1, 1, 1]
    nobody_seen = pd.DataFrame(columns=["id", "t", "y"])
    same(risks(standard, nobody_seen, patients[:1], landmark=landmark)[0], result.risk[:3])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("landmark", [5, "last_visit"])
def test_no_patients_give_no_rows(standard, tables, kind, landmark):
    result = standard.predict(
        *(KINDS[kind](t[:0]) for t in tables), landmark=landmark, horizons=[1, 2]
    )
    assert result.shape == (0, 9)


@pytest.mark.parametrize("junk", [np.nan, np.inf, -1e300, "lost"])
def test_nothing_after_the_landmark_matters(standard, tables, junk):
    visits, patients = tables
    expected = risks(standard, *tables)
    corrupt = visits.assign(
        y=visits.y.astype(type(junk) if junk != "lost" else object).mask(visits.t > 5, junk)
    )
    same(risks(standard, corrupt, patients.assign(time=99.0, status="?")), expected)
    same(risks(standard, corrupt, patients.drop(columns=["time", "status"])), expected)
    merged = visits.merge(patients)
    merged["age"] = merged.age.astype(object).mask(merged.t > 5, junk)
    same(risks(standard, merged), expected)


def test_a_visit_at_the_landmark_counts_and_a_missing_value_removes_only_itself(standard):
    patients = pd.DataFrame({"id": [1], "trt": [0], "age": [50]})
    visits = pd.DataFrame({"id": 1, "t": [1, 2, 5, np.nextafter(5, 6)], "y": [1, None, 2, 9]})
    assert standard.predict(visits, patients, **CALL).n_visits[0] == 2
    same(risks(standard, visits, patients), risks(standard, visits.loc[[0, 2]], patients))


def test_who_is_at_risk(standard):
    outcomes = [
        (4, 1, "event_by_landmark"),
        (5, 1, "event_by_landmark"),
        (4, 0, "censored_before_landmark"),
        (4, None, "follow_up_ended"),
        (5, 0, ""),
        (6, 1, ""),
        (None, None, ""),
        (None, 1, "event_time_missing"),
    ]
    patients = pd.DataFrame(outcomes, columns=["time", "status", "flag"]).assign(
        id=range(8), trt=0, age=50
    )
    result = standard.predict(
        pd.DataFrame({"id": [0], "t": [0], "y": [1]}), patients, landmark=5, horizons=1
    )
    assert result.flag.tolist() == patients.flag.tolist()
    assert result.risk.isna().tolist() == [True] * 4 + [False] * 4


def test_text_statuses_and_several_kinds_of_censoring(tables):
    model = jm.JointModel(
        cohorts.predictor(STANDARD).model.markers,
        {"death": jm.Event("trt + age + value(y)", baseline=jm.Weibull(), code="dead")},
        time="t",
        event_time="time",
        status="status",
        censored=("alive", "moved"),
    )
    predictor, (visits, patients) = model.with_parameters(cohorts.parameters(STANDARD)), tables
    patients = patients.assign(time=1.0, status=["dead", "moved", "alive", "alive"] * 10)
    flags = predictor.predict(visits, patients, landmark=5, horizons=1).flag[:3].tolist()
    assert flags == ["event_by_landmark", "censored_before_landmark", "censored_before_landmark"]
    with pytest.raises(jm.DataError, match=r"'status' holds 'Dead'.*censored="):
        predictor.predict(visits, patients.assign(status="Dead"), **CALL)


def test_per_patient_landmarks_and_absolute_times(standard, tables):
    visits, patients = tables[0], tables[1][["id", "trt", "age"]]
    last = visits.groupby("id").t.max().to_numpy()
    result = standard.predict(visits, patients, landmark="last_visit", times=[9, 20])
    assert_array_equal(result.landmark[::2], last)
    assert_array_equal(result.flag[::2] == "time_before_landmark", last > 9)
    assert_array_equal(result.risk[::2].isna(), last > 9)
    assert_allclose(result.horizon[1::2], 20 - last)
    by_column = standard.predict(visits, patients.assign(s=last), landmark="s", times=[9, 20])
    pd.testing.assert_frame_equal(by_column, result)
    for k in np.argsort(last)[[0, -1]]:
        truth = cohorts.settled_risk(STANDARD, visits, patients.iloc[k], last[k], [20 - last[k]])
        assert_allclose(result.risk[2 * k + 1], truth[0], atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_one_table_with_the_patients_columns_repeated(standard, kind):
    visits, patients = cohorts.simulate(SPARSE, 60)  # some have no visit, or none by the landmark
    merged = patients.merge(visits, how="left")
    expected = standard.predict(visits, patients, **CALL)
    assert (expected.n_visits == 0).any() and expected.risk.isna().any()
    result = pa.table(standard.predict(KINDS[kind](merged), **CALL)).to_pandas()
    pd.testing.assert_frame_equal(result, expected, check_dtype=False)


@pytest.mark.parametrize("unit", [365.25, 365.25 * 86400, 1e-3])
@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_units_do_not_matter(standard, tables, unit, precision):
    s, (visits, patients), per = STANDARD, tables, np.array([1000, 1000 / unit])
    scaled = replace(
        s,
        beta=tuple(np.array(s.beta) * per[[0, 1, 1]]),
        sigma=1000 * s.sigma,
        D=np.array(s.D) * np.outer(per, per),
        intercept=s.intercept - s.shape * np.log(unit) - 1950 * s.gamma[1],
        alpha=s.alpha / 1000,
    )
    visits = visits.assign(t=visits.t * unit, y=1000 * visits.y)
    patients = patients.assign(age=patients.age + 1950, time=patients.time * unit)
    call = {"landmark": 5 * unit, "horizons": unit * np.array([1, 3, 5]), "precision": precision}
    bound = 1e-10 if precision == "float64" else 1e-4
    assert_allclose(
        risks(cohorts.predictor(scaled), visits, patients, **call),
        risks(standard, *tables),
        atol=bound,
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "ids",
    [
        pd.Series(["007", "7", "7.0"]),
        pd.Series([2**53, 2**53 + 1, 2**63 - 1]),
        pd.Series([2**64 - 1, 2**64 - 2, 0], dtype="uint64"),
        pd.Series(["b", "a", "c"], dtype="category"),
        pd.Series([3, 1, 2], dtype="Int32"),
    ],
)
def test_ids_are_opaque_and_come_back_unchanged(standard, kind, ids):
    def frames(ids):
        visits = pd.DataFrame({"id": ids[::-1], "t": 1.0, "y": [0.0, 1.0, 2.0]})
        return visits.reset_index(drop=True), pd.DataFrame({"id": ids, "trt": 0, "age": 50})

    given = [KINDS[kind](table) for table in frames(ids)]
    result = standard.predict(*given, **CALL)
    assert pa.table(result)["id"].to_pylist()[::3] == ids.tolist()
    assert pa.table(result)["id"].type == pa.table(given[1])["id"].type
    same(np.asarray(result["risk"]), risks(standard, *frames(pd.Series(range(3)))).ravel())


FAULTS = {
    "missing age": (
        lambda v, p: (v, changed(p, "age", 0, np.nan)),
        r"'age' is missing for 1 patient \(id {id}\)",
    ),
    "infinite age": (
        lambda v, p: (v, changed(p, "age", 0, np.inf)),
        r"'age' is not finite.*id {id}\)",
    ),
    "text for age": (
        lambda v, p: (v, changed(p, "age", 0, "old")),
        r"'age' holds 'old'.*id {id}\)",
    ),
    "missing time": (
        lambda v, p: (changed(v, "t", 1, np.nan), p),
        r"time 't' is missing.*id {id}\)",
    ),
    "infinite time": (
        lambda v, p: (changed(v, "t", 1, np.inf), p),
        r"time 't' is infinite.*id {id}\)",
    ),
    "infinite marker": (
        lambda v, p: (changed(v, "y", 1, np.inf), p),
        r"'y', is not finite.*id {id}\)",
    ),
    "text for marker": (
        lambda v, p: (changed(v, "y", 1, "<0.1"), p),
        r"'y' holds '<0.1'.*id {id}\)",
    ),
    "id twice": (
        lambda v, p: (v, pd.concat([p, p[:1]])),
        r"'id' of the patients.*repeats.*id {id}\)",
    ),
    "unknown id": (lambda v, p: (v, p[1:]), r"not in the patients table.*id {id}\)"),
    "missing id": (
        lambda v, p: (changed(v, "id", 2, np.nan), p),
        r"'id' of the visits.*from 1: 3\)",
    ),
    "text and integer ids": (lambda v, p: (v.astype({"id": str}), p), "'id' is text.*but int64"),
    "mixed ids": (lambda v, p: (changed(v, "id", 0, "x"), p), "'id' mixes text and numbers"),
    "misspelt column": (lambda v, p: (v, p.rename(columns={"age": "Age"})), "Did you mean 'Age'"),
    "no marker column": (lambda v, p: (v.drop(columns="y"), p), "visits table has no column 'y'"),
    "repeated column": (lambda v, p: (v, pd.concat([p, p.age], axis=1)), "repeats a column"),
    "dates": (lambda v, p: (v.assign(t=pd.Timestamp("2020-01-01")), p), "'t' holds timestamp"),
    "unknown status": (
        lambda v, p: (v, p.assign(time=1, status=2)),
        r"'status' holds 2.*id {id}\b",
    ),
    "negative event time": (lambda v, p: (v, changed(p, "time", 0, -1)), r"negative.*id {id}\)"),
    "changing covariate": (
        lambda v, p: (changed(v.merge(p), "age", 1, 1), None),
        r"'age' changes.*id {id}\)",
    ),
    "tables disagree": (lambda v, p: (v.assign(age=1), p), "'age' changes.*or differs"),
    "bytes": (lambda v, p: (v, p.assign(age=b"50")), "'age' holds binary"),
    "not a table": (lambda v, p: (pl.from_pandas(v).lazy(), p), "not a LazyFrame"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_tables_get_errors_that_name_the_column_and_the_patients(standard, tables, fault):
    spoil, message = FAULTS[fault]
    with pytest.raises(jm.DataError, match=message.format(id=tables[1].id[0])):
        standard.predict(*spoil(*tables), **CALL)


def test_the_log_of_zero_is_an_error():
    visits = pd.DataFrame({"id": ["a", "b"], "t": [1.0, 0.0], "y": [0.0, 1.0]})
    with pytest.raises(jm.DataError, match=r"from 'y', is not finite for 1 patient \(id 'a'\)"):
        build("log(y) ~ t").predict(visits, **CALL)
    with pytest.raises(jm.DataError, match=r"'log\(t\)' is not finite.*\(id 'b'\)"):
        build("y ~ log(t)", beta={"Intercept": 0, "log(t)": 1}).predict(visits, **CALL)


def test_a_missing_landmark_is_an_error(standard, tables):
    with pytest.raises(jm.DataError, match="'s' is missing for 40 patients"):
        standard.predict(tables[0], tables[1].assign(s=np.nan), landmark="s", horizons=1)
    with pytest.raises(jm.DataError, match="ambiguous"):
        standard.predict(
            tables[0], tables[1].assign(last_visit=1), landmark="last_visit", horizons=1
        )


@pytest.mark.parametrize(("wild", "flag"), [(100, ""), (-1e4, ""), (1e200, "numerical_failure")])
def test_one_wild_value_never_spoils_the_batch(standard, tables, wild, flag):
    result = standard.predict(
        changed(tables[0], "y", 1, wild), tables[1], **CALL, check_inputs=False
    )
    same(result.risk[3:], risks(standard, *tables).ravel()[3:])
    assert (result.flag[:3] == flag).all()
    assert (result.risk[:3].isna() if flag else result.risk[:3].between(0, 1)).all()


@pytest.mark.parametrize("time", [4.1, 4.3, 1.63, 0.7])
def test_ties_with_the_landmark_survive_float32_and_decimal_times(standard, time):
    visits = pd.DataFrame({"id": [1, 1], "t": [0, time], "y": [0.0, 3.0]})
    patients = pd.DataFrame(
        {"id": [1, 2], "trt": 0, "age": 50, "time": [9, time], "status": 1, "s": time}
    )
    expected = standard.predict(visits, patients, landmark=time, horizons=3)
    assert (expected.n_visits[0], expected.flag[1]) == (2, "event_by_landmark")

    def stored(table, column, dtype):
        return pl.from_pandas(table).with_columns(pl.col(column).cast(pl.String).cast(dtype))

    for dtype in (pl.Float32, pl.Decimal(10, 2), pl.Decimal(10, 4)):
        for tables, landmark in [
            ((stored(visits, "t", dtype), stored(patients, "time", dtype)), time),
            ((visits, stored(patients, "s", dtype)), "s"),
            ((visits, patients), np.float32(time)),
        ]:
            result = pa.table(standard.predict(*tables, landmark=landmark, horizons=3)).to_pandas()
            assert_allclose(result.risk, expected.risk, atol=1e-6)
    arrays = standard.arrays(visits, patients[:1])
    single = jax.tree.map(lambda x: x if x.dtype == bool else x.astype(np.float32), arrays)
    for record, landmark in [(single, time), (arrays, np.float32(time))]:
        with jax.enable_x64(True):
            fixed = jm.kernels.risk(
                standard.kernel_model, record, landmark, [3], jm.GaussHermite(15)
            )
        controlled = jm.score(standard.kernel_model, record, landmark, [3])
        assert_allclose([fixed.value.item(), controlled.risk.item()], expected.risk[0], atol=1e-4)


def in_two_chunks(table):
    return pd.concat([table[:7].copy(), table[7:].copy()])


STORAGE = {
    "chunked text": lambda t: in_two_chunks(
        t.astype({"id": "string[pyarrow]", "arm": "string[pyarrow]"})
    ),
    "chunked Arrow-backed": lambda t: in_two_chunks(
        pa.table(t).to_pandas(types_mapper=pd.ArrowDtype)
    ),
    "chunked Arrow": lambda t: pa.concat_tables(
        pa.table(part.astype({"arm": "category"})) for part in (t[:7], t[7:])
    ),
    "nullable": lambda t: t.convert_dtypes(),
    "Arrow string views": lambda t: pa.table(
        pl.from_pandas(t).cast({"id": pl.String, "arm": pl.Enum(["a", "b"])})
    ),
    "Polars enum ids": lambda t: pl.from_pandas(t.astype({"id": str})).cast(
        {"id": pl.Enum(list(map(str, range(200))))}
    ),
    "UUID ids": lambda t: t.assign(id=[uuid.UUID(int=k) for k in t.id]),
}


@pytest.mark.parametrize("storage", STORAGE)
def test_how_columns_are_stored_does_not_matter(tables, storage):
    patients = tables[1][["id"]].assign(arm=["a", "b"] * 20)
    visits, convert = tables[0].merge(patients), STORAGE[storage]
    predictor = build(
        event="arm + value(y)", gamma={"arm[T.b]": 1, "value(y)": 1}, data=convert(visits)
    )
    expected = risks(predictor, visits, patients)
    same(risks(predictor, convert(visits)), expected)
    result = predictor.predict(convert(visits), convert(patients), **CALL)
    same(np.asarray(result["risk"], float), expected.ravel())
    if not isinstance(result, pa.Table):
        assert result["id"].dtype == convert(patients)["id"].dtype


def test_outcomes_are_never_half_read(standard, tables):
    visits, patients = tables
    result = standard.predict(
        visits, patients.rename(columns={"time": "Time"}), landmark=5, horizons=1
    )
    assert_array_equal(result.flag == "event_time_missing", patients.status == 1)
    with pytest.raises(jm.DataError, match=r"'time' changes.*or differs"):
        standard.predict(visits.assign(time=4.5), patients, **CALL)


def test_a_comparison_does_not_hide_a_value_that_is_not_finite(tables):
    predictor = build(event="I(log(x) > 0)", gamma={"I(log(x) > 0)": 1})
    with pytest.raises(jm.DataError, match="not finite for 40 patients"):
        predictor.predict(tables[0], tables[1].assign(x=-1), **CALL)
