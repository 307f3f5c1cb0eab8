"""Tables in many files, scored in parts, and written whole or not at all."""

import errno
import gzip
import os
import signal
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from typer.testing import CliRunner

import jaxjm as jm
from benchmarks import cohorts
from jaxjm.cli import app
from jaxjm.files import database, parts, spill, writing
from jaxjm.scoring.request import Request
from tests.helpers import CALL, assert_same_fit, build

OPTIONS = "--landmark 5 --horizons 1,3,5"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, standard):
    """The working folder has a saved model, and a folder for temporary files."""
    monkeypatch.chdir(tmp_path)
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    standard.save("model.json")


@pytest.fixture
def small_parts(monkeypatch):
    """Returns the number of visits in each part that is asked about."""
    for module, name in [(parts, "PART_SIZE"), (parts, "BLOCK_ROWS")]:
        monkeypatch.setattr(module, name, 300)
    for module in (parts, database):
        monkeypatch.setattr(module, "BATCH_ROWS", 100)
    sizes, question = [], Request.encode_partition

    def counted(self, visits, patients=None):
        sizes.append(len(visits))
        return question(self, visits, patients)

    monkeypatch.setattr(Request, "encode_partition", counted)
    return sizes


@pytest.fixture
def shuffled(trial):
    return [table.sample(frac=1, random_state=0, ignore_index=True) for table in trial]


def save(table, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith(".parquet"):
        table.to_parquet(path)
    else:
        table.to_csv(path, index=False, sep="\t" if ".tsv" in path else ",")


def scatter(table, name, suffixes=(".parquet",) * 3):
    for k, rows in enumerate(np.array_split(np.arange(len(table)), len(suffixes))):
        save(table.iloc[rows], f"{name}/{k}{suffixes[k]}")


def as_text(table):
    return table.assign(id=table.id.astype(str))


def run(command):
    return CliRunner().invoke(app, command, catch_exceptions=False)


def assert_same(found, expected):
    assert_frame_equal(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("suffixes", [(".parquet",) * 3, (".csv", ".tsv.gz", ".parquet")])
@pytest.mark.parametrize("one_table", [False, True])
def test_scattered_files_give_the_rows_of_memory(
    standard, shuffled, small_parts, suffixes, one_table
):
    tables = [shuffled[0].merge(shuffled[1])] if one_table else shuffled
    for table, name in zip(tables, ("visits", "patients"), strict=False):
        scatter(table, name, suffixes)
    found = standard.predict("visits", None if one_table else "patients/*", **CALL)
    assert len(small_parts) > 10
    assert max(small_parts) < 400
    assert not any(Path("temporary").iterdir())
    tables = tables if suffixes[0] == ".parquet" else list(map(as_text, tables))
    assert_same(found, standard.predict(*tables, **CALL))


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.tsv", "out.csv.gz", "out.tsv.gz"])
def test_each_kind_of_output_has_every_block(standard, shuffled, small_parts, name):
    scatter(shuffled[0], "visits")
    save(shuffled[1], "patients.parquet")
    result = run(f"predict model.json visits patients.parquet {OPTIONS} -o {name}")
    expected = standard.predict(*shuffled, **CALL)
    n_ended = (expected.flag == "event_by_landmark").sum()
    assert f"{n_ended} of 1,200 rows are flagged event_by_landmark" in result.stderr
    separator = "\t" if ".tsv" in name else ","
    found = pd.read_parquet(name) if "parquet" in name else pd.read_csv(name, sep=separator)
    assert found.id.tolist() == expected.id.tolist()
    assert_allclose(found.risk, expected.risk, rtol=0, atol=1e-12)


def test_ids_meet_whatever_their_type_of_number(standard, shuffled, small_parts):
    visits, patients = shuffled
    save(visits[:900].astype({"id": "int32"}), "visits/a.parquet")
    save(visits[900:].astype({"id": "float64"}), "visits/b.parquet")
    save(patients.astype({"id": "uint16"}), "patients.parquet")
    found = standard.predict("visits", "patients.parquet", **CALL)
    assert_allclose(found.risk, standard.predict(*shuffled, **CALL).risk, rtol=0, atol=1e-12)


def test_huge_ids_stay_apart(standard, shuffled, small_parts):
    tables = [table.assign(id=table.id + 2**62) for table in shuffled]
    save(tables[0], "visits.parquet")
    save(tables[1], "patients.parquet")
    assert_same(
        standard.predict("visits.parquet", "patients.parquet", **CALL),
        standard.predict(*tables, **CALL),
    )


def test_a_float32_visit_at_the_landmark_counts_beside_float64_files(standard):
    for name, kind in (("a", "float32"), ("b", "float64")):
        row = pd.DataFrame({"id": [1], "t": 4.3, "y": 1.0, "trt": 0, "age": 50})
        save(row.astype({"t": kind}), f"visits/{name}.parquet")
    result = standard.predict("visits", landmark=4.3, horizons=1, duplicate_visits="keep")
    assert result.n_visits.tolist() == [2]


def test_a_partitioned_export_gives_the_column_in_its_folders(standard, tables):
    visits, patients = tables
    save(visits, "v[1]'s.parquet")
    patients.to_parquet("patients", partition_cols=["trt"])
    Path("patients/_SUCCESS").touch()
    Path("patients/.hidden.crc").touch()
    found = standard.predict("v[1]'s.parquet", "patients", **CALL)
    assert_same(found, standard.predict(visits, patients.sort_values("trt", kind="stable"), **CALL))


def test_only_folders_below_the_given_path_are_columns(standard, tables):
    visits, patients = tables
    visits.rename(columns={"id": "ID"}).to_parquet("visits", partition_cols=["ID"])
    save(patients, "patients.parquet")
    expected = standard.predict(as_text(visits), as_text(patients), **CALL)
    assert_same(standard.predict("visits", "patients.parquet", **CALL), expected)
    save(visits, "age=3/export/visits.csv")
    for path in ("age=3/export/visits.csv", "age=3/export", "age=3/*/*.csv"):
        assert_same(standard.predict(path, "patients.parquet", **CALL), expected)


def test_ids_that_would_be_rounded_are_refused(standard):
    ids = pa.array([10**45 + 1, 10**45 + 2], pa.decimal256(50))
    pq.write_table(pa.table({"id": ids}), "visits.parquet")
    with pytest.raises(jm.DataError, match="would be rounded"):
        standard.predict("visits.parquet", **CALL)


def test_a_zoned_date_is_a_landmark_for_dates_in_text():
    Path("visits.csv").write_text("id,t,y,born\n1,2020-01-02T00:00Z,1,2020-01-01T00:00Z\n")
    known = build(origin="born", unit="days")
    found = known.predict("visits.csv", landmark="2020-01-04T00:00Z", horizons=0)
    assert (found.landmark[0], found.n_visits[0]) == (3, 1)


def test_every_verb_takes_paths(fitted, trial):
    visits, patients = trial[0], trial[1].assign(start=2.0, bmi=np.arange(400) % 7)
    scatter(visits, "visits")
    save(patients, "patients.parquet")
    paths, call = ("visits", Path("patients.parquet")), {"landmark": "start", "horizons": 2}
    assert_same_fit(cohorts.model().fit(*paths), fitted, within=1e-6)
    expected = fitted.predict(visits, patients, **call)
    assert_same(fitted.predict(paths[0], patients, **call), expected)
    assert fitted.predict(visits, patients, **call, output="risks.csv") is None
    assert_same(
        fitted.evaluate(*paths, **call, risks="risks.csv"),
        fitted.evaluate(visits, patients, **call, risks=expected),
    )
    assert_same(fitted.random_effects(*paths), fitted.random_effects(visits, patients))
    simulated = fitted.simulate(paths[1], visit_gap=1), fitted.simulate(patients, visit_gap=1)
    assert_same(simulated[0][1], simulated[1][1])


def test_parquet_keeps_the_order_of_categories_and_refuses_durations(tables):
    visits, patients = tables
    arm = pd.Categorical.from_codes(patients.trt, ["placebo", "drug"])
    scatter(visits, "visits")
    scatter(patients.assign(arm=arm), "patients")
    gamma = {"arm[T.drug]": 0.5, "value(y)": 1}
    known = build(event="arm + value(y)", gamma=gamma, data=("visits", "patients"))
    assert known.parameters["events"]["death"]["coefficients"] == gamma
    scatter(visits.assign(t=pd.to_timedelta(visits.t, "D")), "visits")
    with pytest.raises(jm.DataError, match="'t' holds duration"):
        known.predict("visits", "patients", **CALL)


ROW = "id,t,y,trt,age\n1,0,1.5,0,50\n"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no file at 'visits'"),
        ({"a.csv": ROW, "notes.docx": ""}, "'notes.docx'.*pattern"),
        ({"a.csv": ROW, "b.csv": "id,t,trt,age\n1,1,0,50\n"}, "a.csv' and .*b.csv' has 'y'"),
        ({"a.csv": ROW + "1,1,2\n"}, "a.csv.*same number of cells"),
        ({"a.csv": ROW + "1,1,2,5,0,\n"}, "same number of cells"),
        ({"a.csv": ROW, "_temporary/a.csv": ROW}, "'_temporary'.*pattern"),
        (
            {"a.csv": "id;t;y;trt;age\n1;0;1,5;0;50", "b.csv": "id;t;y;trt;age\n1;1;1.500;0;50"},
            "thousands",
        ),
        ({"a.parquet": ROW}, "Cannot read .*a.parquet"),
        ({"a.csv": gzip.compress(ROW.encode())}, "a.csv.*UTF-8.*gzip"),
        ({"a.csv.gz": gzip.compress(ROW.encode())[:-9]}, "Cannot read .*a.csv.gz"),
    ],
)
def test_files_that_make_no_table_are_refused(standard, files, message):
    for name, content in files.items():
        Path("visits", name).parent.mkdir(parents=True, exist_ok=True)
        Path("visits", name).write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
    with pytest.raises(jm.DataError, match=message):
        standard.predict("visits", **CALL)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda v, p: (v, pd.concat([p, p[:1]])), "repeats an id.*parts of the files"),
        (lambda v, p: (v, p[p.id != v.id[0]]), "not in the patients table"),
        (lambda v, p: (as_text(v), p), "is text .* in the visits table"),
        (lambda v, p: (v.assign(id=v.id.where(v.index != 2000)), p), "'id' is missing"),
        (lambda v, p: (v.drop(columns="id"), p), "has no column 'id'"),
    ],
)
def test_faults_between_parts_are_still_found(standard, shuffled, small_parts, change, message):
    for table, name in zip(change(*shuffled), ("visits", "patients"), strict=True):
        scatter(table, name)
    with pytest.raises(jm.DataError, match=message):
        standard.predict("visits", "patients", **CALL)
    assert not any(Path("temporary").iterdir())


def test_ids_cannot_be_text_in_only_some_files(standard, tables):
    save(tables[0][:9], "visits/a.parquet")
    save(as_text(tables[0][9:]), "visits/b.parquet")
    with pytest.raises(jm.DataError, match=r"is text in .*b.parquet', but not in"):
        standard.predict("visits", tables[1], **CALL)


@pytest.mark.parametrize(
    ("text", "decimal"),
    [
        ("id;t;y;trt;age\n1;0,5;1,25;0;1.050\n", ","),
        ("id\tt\ty\ttrt\tage\n1\t0,500\t1,250\t0\t1050\n", ","),
        ('id,t,y,trt,age\n1,0.5,1.25,0,"1,050"\n', "."),
        ('id,t,y,trt,age\n1,0.5,1.25,0,"1,050.0"\n', None),
        ("id;t;y;trt;age\n1;0,5;1,25;0;1.050,000\n", None),
        ("id;t;y;trt;age\n1;0,5;1,25;0;1\N{NO-BREAK SPACE}050,0\n", None),
        ('id,t,y,trt,age\n1,"0,5","1,25",0,1050\n', None),
        (
            '"A title,\nover two lines"\r\n\r\nid,t,y,trt,age\n1,0.5,1.25,0,1050\r\n , \n,,,,,,\n',
            None,
        ),
    ],
)
def test_numbers_are_read_as_they_were_meant(text, decimal):
    known = build(event="age + value(y)", gamma={"age": 1e-3, "value(y)": 1})
    Path("visits.csv").write_bytes(text.encode())
    expected = known.predict(pd.DataFrame({"id": ["1"], "t": 0.5, "y": 1.25, "age": 1050}), **CALL)
    assert_same(known.predict(jm.Files("visits.csv", decimal=decimal), **CALL), expected)


def test_a_decimal_mark_is_judged_over_the_whole_file(standard, small_parts):
    rows = [f"{k};0;1,250;0;50" for k in range(5000)]
    Path("visits.csv").write_text("\n".join(["id;t;y;trt;age", *rows, "5000;0;1.5;0;50"]))
    with pytest.raises(jm.DataError, match=r"'1,250' in .* or '1.5' in .* --decimal"):
        standard.predict("visits.csv", **CALL)
    with pytest.raises(jm.DataError, match=r"'1.5' in 'visits.csv' has a point"):
        standard.predict(jm.Files("visits.csv", decimal=","), **CALL)


@pytest.mark.parametrize(
    ("last", "dates", "days"),
    [
        ("13/04/2020", None, 93),
        ("04/13/2020 1:00 PM", None, 63),
        ("2020-04-13", "day-first", 93),
        ("2020-04-13", "month-first", 63),
        ("2020-04-13", None, "could have the day or the month first.*--dates"),
        ("13/04/2020\n201,04/13/2020", None, "could have the day or the month first"),
        ("13/04/2020", "month-first", "'13/04/2020', which is not a date if they are month"),
    ],
)
def test_one_order_of_dates_holds_in_every_part(small_parts, monkeypatch, last, dates, days):
    monkeypatch.setattr(parts, "PART_SIZE", 50)
    build(origin="born", unit="days").save("model.json")
    rows = [*(f"{k},03/04/2020" for k in range(200)), *f"200,{last}".split("\n")]
    Path("visits.csv").write_text("id,t,y,born\n" + "".join(f"{x},1,2020-01-01\n" for x in rows))
    options = f"--dates {dates}" * bool(dates)
    result = run(f"predict model.json visits.csv --landmark last_visit --horizons 0 {options}")
    if isinstance(days, str):
        assert (result.exit_code, result.stdout) == (1, "")
        assert pd.Series(result.stderr).str.contains(days).all()
    else:
        assert {row.split(",")[1] for row in result.stdout.splitlines()[1:201]} == {str(days)}
        assert len(small_parts) > 2


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


INTERRUPTIONS = {
    "full disk": (full_disk, 1),
    "Ctrl-C": (lambda: os.kill(os.getpid(), signal.SIGINT), 130),
    "terminated": (lambda: os.kill(os.getpid(), signal.SIGTERM), 143),
}
PLACES = {
    "spilling": (spill.Spill, "add", "out.csv"),
    "scoring": (Request, "compute_risks", "out.csv"),
    "writing CSV": (writing, "_formatted", "out.csv"),
    "writing Parquet": (pq.ParquetWriter, "write_table", "out.parquet"),
    "printing": (writing, "_formatted", None),
}


@pytest.fixture
def ctrl_c():
    """A shell starts a background job with that signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("interruption", INTERRUPTIONS)
@pytest.mark.parametrize("place", PLACES)
def test_an_interrupted_run_leaves_things_as_they_were(
    shuffled, small_parts, monkeypatch, interruption, place
):
    (interrupt, status), (owner, name, output) = INTERRUPTIONS[interruption], PLACES[place]
    scatter(shuffled[0].merge(shuffled[1]), "visits")
    Path(output or "other").write_text("earlier")
    before, calls, original = sorted(Path().rglob("*")), [], getattr(owner, name)

    def failing(*arguments, **options):
        calls.append(None)
        if len(calls) == 3:
            interrupt()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)
    result = run(f"predict model.json visits {OPTIONS} " + f"-o {output}" * bool(output))
    assert (result.exit_code, result.stdout) == (status, "")
    assert Path(output or "other").read_text() == "earlier"
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize("visits", ["visits", "visits/*.parquet", "**/1.parquet"])
@pytest.mark.parametrize("output", ["visits/1.parquet", "link.parquet", "~/link.parquet"])
def test_the_output_never_replaces_an_input(standard, tables, visits, output, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    scatter(tables[0].merge(tables[1]), "visits")
    Path("link.parquet").symlink_to("visits/1.parquet")
    before = Path("link.parquet").read_bytes()
    assert "one of the inputs" in run(f"predict model.json {visits} {OPTIONS} -o {output}").stderr
    with pytest.raises(jm.ArgumentError, match="one of the inputs"):
        standard.predict(visits, **CALL, output=output)
    assert Path(output).expanduser().read_bytes() == before


def test_formulas_are_escaped_only_in_csv_files(standard, tables, small_parts):
    save(tables[0].merge(tables[1]).assign(id=lambda x: "=A" + x.id.astype(str)), "visits.csv")
    with pytest.warns(UserWarning, match="120 cell.* in 'id' look like spreadsheet formulas"):
        standard.predict("visits.csv", **CALL, output="out.csv")
    assert pd.read_csv("out.csv").id.str.startswith("'=A").all()
    assert standard.predict("visits.csv", **CALL).id.str.startswith("=A").all()


def test_files_with_no_row_give_a_table_with_none(standard, tables):
    pq.write_table(pa.table(tables[0].merge(tables[1]))[:0], "visits.parquet")
    Path("visits.csv").write_text("id,t,y,trt,age")
    for name in ("visits.parquet", "visits.csv"):
        assert run(f"predict model.json {name} {OPTIONS}").stdout.count("\n") == 1


def test_a_simulation_reads_patients_from_files_of_both_kinds(standard, tables):
    patients, plan = tables[1][["id", "trt", "age"]], {"follow_up": 5, "visit_gap": 1}
    Path("patients").mkdir()
    patients[:20].to_csv("patients/a.csv", index=False)
    patients[20:].to_parquet("patients/b.parquet")
    found, expected = (standard.simulate(x, **plan)[1] for x in ("patients", patients))
    assert found.id.tolist() == patients.id.astype(str).tolist()
    assert found.time.tolist() == expected.time.tolist()
