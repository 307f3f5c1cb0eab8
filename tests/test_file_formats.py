"""Every supported file format gives the result of the clean CSV, and any other is refused."""

import datetime
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxjm as jm
from benchmarks import cohorts
from jaxjm.cli import app
from jaxjm.design.inputs import tables_for
from jaxjm.files import csv as csv_files
from jaxjm.files import parts
from jaxjm.files.reading import open_readers, read_whole
from jaxjm.files.wanted import Wanted
from jaxjm.tables.columns import Table
from tests.file_helpers import (
    WRITERS,
    get_rows,
    read_column,
    read_columns,
    write_workbook,
    write_zip,
)
from tests.helpers import CALL, assert_same_fit, build, risks


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("suffix", WRITERS)
def test_each_format_gives_the_risks_of_csv(standard, tables, suffix):
    for table, name in zip(tables, ("visits", "patients"), strict=True):
        WRITERS[suffix](table, name + suffix)
        table.to_csv(f"{name}.csv", index=False)
    expected = standard.predict("visits.csv", "patients.csv", **CALL)
    for patients_path in (f"patients{suffix}", "patients.csv"):
        actual = standard.predict(f"visits{suffix}", patients_path, **CALL)
        assert actual.id.astype(str).tolist() == expected.id.tolist()
        assert_allclose(actual.risk, expected.risk, rtol=0, atol=1e-12)


@pytest.mark.parametrize("suffix", [".xlsx", ".xpt", "-utf-16.txt"])
def test_formats_give_the_fit_of_data_frames(fitted, trial, suffix):
    WRITERS[suffix](trial[0], f"visits{suffix}")
    WRITERS[suffix](trial[1], f"patients{suffix}")
    assert_same_fit(cohorts.model().fit(f"visits{suffix}", f"patients{suffix}"), fitted, 1e-6)


def test_a_directory_of_mixed_formats_is_streamed(standard, tables, monkeypatch):
    monkeypatch.setattr(parts, "PART_SIZE", 300)
    visits, patients = tables
    Path("visits").mkdir()
    Path("visits/~$0.xlsx").write_text("Excel's lock file")
    suffixes = [".xlsx", ".xpt", ".dta", ".SAV", ".feather", ".csv.zip"]
    for index, suffix in enumerate(suffixes):
        rows = visits[index :: len(suffixes)].reset_index(drop=True)
        WRITERS[suffix](rows, f"visits/{index}{suffix}")
    pyreadstat.write_sav(patients, "patients.sav")
    assert_allclose(risks(standard, "visits", "patients.sav"), risks(standard, *tables), atol=1e-12)


def test_a_command_selects_sheets_and_members(standard, tables):
    visits, patients = tables
    standard.save("model.json")
    write_workbook("a#1.xlsx", Visits=get_rows(visits), Patients=get_rows(patients))
    write_zip("b.zip", {"visits.csv": visits.to_csv(), "x/patients.csv": patients.to_csv()})

    def run_predict(paths):
        command = f"predict model.json {paths} --landmark 5 --horizons 1,3,5"
        return CliRunner().invoke(app, command, catch_exceptions=False)

    assert "'Visits', 'Patients'. Select one" in run_predict("a#1.xlsx").stderr
    assert "b.zip#NAME" in run_predict("b.zip").stderr
    for paths in ("a#1.xlsx#visits b.zip#patients.csv", "b.zip#visits.csv a#1.xlsx#Patients"):
        actual = pd.read_csv(io.StringIO(run_predict(paths).stdout)).risk
        assert_allclose(actual, risks(standard, *tables).ravel(), rtol=0, atol=1e-12)
    with pytest.raises(jm.DataError, match="'Visits', 'Patients'"):
        read_columns(jm.Files("a#1.xlsx", sheet="Labs"))
    with pytest.raises(jm.ArgumentError, match=r"sheet applies to .xlsx"):
        read_columns(jm.Files("b.zip", sheet="Visits"))


# Text encodings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le"])
def test_text_is_decoded_wherever_its_first_accent_is(encoding, monkeypatch):
    monkeypatch.setattr(csv_files, "SAMPLE_BYTES", 64)
    monkeypatch.setattr(csv_files, "BLOCK_BYTES", 64)
    generator = np.random.default_rng(0)
    for padding in (*range(54, 62), 500):  # a character spans the end of the first block
        accented_id = "a".join(generator.choice(list("éßµøÅ€’–±"), 2))  # noqa: RUF001
        ids = ["x" * padding, accented_id]
        Path("a.csv").write_bytes("\n".join(["id", *ids, "z"]).encode(encoding))
        assert read_column("a.csv", "id") == [*ids, "z"]


def test_a_transcoded_copy_never_has_a_name(tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    write_zip("a.zip", {"a.csv": "id;y\né;1,5\n".encode("cp1252")})
    (reader,) = open_readers([jm.Files("a.zip")], Wanted("id", {}, ["y"]))
    batches = reader.batches()
    assert next(batches).to_pylist() == [{"id": "é", "y": "1.5"}]
    assert list(temporary_directory.iterdir()) == []
    batches.close()


# Excel


def test_excel_cells_are_read_by_value():
    cells = [1.125, "2,5", 1e-7, 3, True, "#N/A", "#DIV/0!", None, datetime.date(2020, 4, 3)]
    write_workbook("a.xlsx", Data=[[None, "ID", "y"], *([None, 7.0, cell] for cell in cells)])
    expected = ["1.125", "2.5", "1e-07", "3", "TRUE", "#N/A", "#DIV/0!", None, "2020-04-03"]
    assert read_columns("a.xlsx") == [{"id": ["7"] * 9, "y": expected}]


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"A": [["id", "y"], [1, 2]], "B": [["patient", "y"], [2, 3]]}, "sheets 'A', 'B'"),
        ({"A": [["patient", "y"], [1, 2]]}, "no header .* 'id'.*'patient'"),
        ({"A": []}, "no header"),
        ({"A": [["id", "y"], [1, 2], [None, 3]]}, "'id' is missing"),
        ({"A": [["id", "y"], [1234567890123450, 2]]}, "rounded"),
        ({"A": [["id", "y"], [1, "1,500"]]}, "thousands"),
    ],
)
def test_ambiguous_workbooks_raise_an_error(sheets, message):
    write_workbook("a.xlsx", **sheets)
    with pytest.raises(jm.DataError, match=message):
        read_columns("a.xlsx")


# SAS, Stata and SPSS


def test_special_missing_values_are_null():
    table = pd.DataFrame({"id": [1.0, 2, 3, np.nan], "y": [1.5, 99, -8, np.nan]})
    pyreadstat.write_sav(table, "a.sav", missing_ranges={"y": [99, {"lo": -9, "hi": -1}]})
    table = pd.DataFrame({"id": [1.0, 2, 3], "y": [1.5, "a", "b"]})
    pyreadstat.write_dta(table, "a.dta", missing_user_values={"y": ["a", "b"]})
    pyreadstat.write_xport(table.assign(y=[1.5, np.nan, np.nan]), "a.xpt")
    missing_value = b"." + bytes(7)
    content = Path("a.xpt").read_bytes()
    assert content.count(missing_value) == 2
    Path("a.xpt").write_bytes(content.replace(missing_value, b"A" + bytes(7)))  # SAS's .A
    expected = {"id": [1, 2, 3], "y": [1.5, None, None]}
    assert read_columns("a.sav", "a.dta", "a.xpt") == [expected] * 3


@pytest.mark.parametrize(
    ("hazard", "options", "expected"),
    [
        ("arm + age", {}, {"arm": ["placebo", "drug"], "status": [0, 1], "age": [50, 90]}),
        ("C(arm)", {}, {"arm": ["placebo", "drug"]}),
        ("C(arm, levels=[1, 2])", {}, {"arm": [1, 2]}),
        ("C(arm, levels=['drug', 'placebo'])", {}, {"arm": ["placebo", "drug"]}),
        ("arm + I(arm * age)", {}, {"arm": [1, 2]}),
        ("1", {"code": "dead"}, {"status": ["alive", "dead"], "y": [0, 1]}),
    ],
)
def test_value_labels_apply_where_the_model_takes_labels(hazard, options, expected):
    table = pd.DataFrame({"id": [1, 2], "arm": [1, 2], "status": [0, 1], "age": [50, 90]})
    labels = {
        "arm": {2: "drug", 1: "placebo", 9: "unknown"},
        "status": {0: "alive", 1: "dead"},
        "age": {90: "90 or older"},
        "y": {0: "none", 1: "mild"},
    }
    pyreadstat.write_sav(
        table.assign(y=[0, 1]), "a.sav", variable_value_labels=labels, missing_ranges={"arm": [9]}
    )
    model = jm.JointModel(
        {"y": jm.Marker("y ~ time")},
        {"death": jm.Event(hazard, **options)},
        event_time="follow_up",
        status="status",
        censored="alive" if options else 0,
    )
    actual, _ = tables_for(model, "a.sav", None)
    assert actual[list(expected)].to_dict("list") == expected
    if expected.get("arm") == ["placebo", "drug"]:
        assert actual.arm.cat.categories.tolist() == ["placebo", "drug"]


def test_a_model_with_numeric_codes_scores_a_labeled_file(standard, tables):
    visits, patients = tables
    patients.to_stata("a.dta", value_labels={"trt": {0: "placebo", 1: "drug"}})
    assert_allclose(risks(standard, visits, "a.dta"), risks(standard, *tables), atol=1e-12)


def test_encoded_stata_ids_are_matched_by_label():
    for name, ids in (("a.dta", ["P2", "P3"]), ("b.dta", ["P1", "P2", "P3"])):
        pd.DataFrame({"id": pd.Categorical(ids)}).to_stata(name)
    assert read_columns("a.dta", "b.dta") == [{"id": ["P2", "P3"]}, {"id": ["P1", "P2", "P3"]}]


@pytest.mark.parametrize(
    ("path", "display_format", "stored_value"),
    [
        ("a.dta", "%td", 22008),  # days since 1960
        ("a.dta", "%tdDD/NN/CCYY", 22008),
        ("a.dta", "%tcDDmonCCYY_HH:MM", 22008 * 86_400_000),
        ("a.xpt", "DATE9.", 22008),
        ("a.xpt", "WORDDATE18.", 22008),
        ("a.sav", "ADATE10", 159783 * 86_400),  # seconds since 14 October 1582
    ],
)
def test_dates_are_not_read_as_their_stored_numbers(path, display_format, stored_value):
    write_file = {"a.dta": pyreadstat.write_dta, "a.xpt": pyreadstat.write_xport}
    table = pd.DataFrame({"id": [1], "y": [float(stored_value)]})
    write_file.get(path, pyreadstat.write_sav)(table, path, variable_format={"y": display_format})
    assert pd.Timestamp(read_column(path)[0]) == pd.Timestamp("2020-04-03")


def test_a_stata_float_keeps_its_precision(standard):
    table = pd.DataFrame({"id": [1], "t": np.float32(4.3), "y": 1.0, "trt": 0, "age": 50})
    table.to_stata("a.dta")
    assert standard.predict("a.dta", landmark=4.3, horizons=1).n_visits.tolist() == [1]
    table.assign(id=np.float32(2**24 + 1)).to_stata("a.dta")
    with pytest.raises(jm.DataError, match="rounded"):
        read_columns("a.dta")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_transport_file_text_is_decoded(encoding):
    table = pd.DataFrame({"id": ["XXXXXXXXX", "b"], "y": 1.5})
    pyreadstat.write_xport(table, "a.xpt", column_labels=["XXXXXXXXX", "y"])
    content = Path("a.xpt").read_bytes().replace(b"XXXXXXXXX", "€ José".encode(encoding).ljust(9))
    Path("a.xpt").write_bytes(content)
    assert read_column("a.xpt", "id") == ["€ José", "b"]


def test_a_transport_file_must_be_one_complete_data_set():
    pyreadstat.write_xport(pd.DataFrame({"id": np.arange(50.0), "y": 1.5}), "a.xpt")
    content = Path("a.xpt").read_bytes()
    for changed_content, message in (
        (content[:-100], "truncated"),
        (content + content[240:], "several"),
    ):
        Path("a.xpt").write_bytes(changed_content)
        with pytest.raises(jm.DataError, match=message):
            read_columns("a.xpt")


# Invalid files


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.rds", "R data file.*write.csv"),
        ("a.RData", "R data file"),
        ("a.json.gz", "JSON"),
        ("a.orc", "ORC"),
        ("a.avro", "Avro"),
        ("a.sqlite", "SQLite"),
        ("a.pkl", "pickle"),
        ("a.tar.gz", "archive.*Extract"),
        ("a.dta.gz", "compressed Stata"),
        ("a.unknown", "not text"),
        *((f"a.{x}", "Cannot read") for x in ("xlsx", "xls", "ods", "sas7bdat", "xpt", "dta")),
        *((f"a.{x}", "Cannot read") for x in ("sav", "feather", "zip")),
    ],
)
def test_errors_name_unsupported_and_corrupt_files(name, message):
    Path(name).write_bytes(bytes(range(256)) * 5)
    with pytest.raises(jm.DataError, match=message) as error:
        read_columns(name)
    assert name in str(error.value)


@pytest.mark.parametrize(("member", "message"), [("a.xlsx", "Excel"), ("a.rds", "R data file")])
def test_a_zip_member_must_be_text(member, message):
    write_zip("a.zip", {member: "id\n1\n"})
    with pytest.raises(jm.DataError, match=message):
        read_columns("a.zip")


def write_spark_output(directory, markers):
    Path(directory).mkdir(parents=True)
    for job_id in (1, 2):
        pq.write_table(pa.table({"id": [job_id]}), f"{directory}/part-0-tid-{job_id}-c0.parquet")
    for name, content in markers.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


@pytest.mark.parametrize("path", ["t", "t/**/*.parquet", "t/site=A"])
@pytest.mark.parametrize(
    ("markers", "message"),
    [
        ({"t/site=A/_started_1": "", "t/site=A/_committed_2": "{}"}, "_started_1.*tid-1"),
        (
            {"t/site=A/_committed_2": json.dumps({"removed": ["part-0-tid-1-c0.parquet"]})},
            "'part-0-tid-1-c0.parquet' as removed",
        ),
        ({"t/site=A/_committed_2": '{"added": ['}, "not a complete JSON"),
        ({"t/_delta_log/0.json": "{}"}, "_delta_log.*Delta Lake"),
        ({"t/.hoodie/hoodie.properties": ""}, "Hudi"),
        ({"t/site=A/_temporary/0/a.parquet": ""}, "'_temporary'.*Spark job"),
    ],
)
def test_uncommitted_and_removed_files_raise_an_error(path, markers, message):
    write_spark_output("t/site=A", markers)
    with pytest.raises(jm.DataError, match=message):
        read_columns(path)


def test_an_iceberg_table_raises_an_error():
    write_spark_output("t/data/site=A", {"t/metadata/v1.metadata.json": "{}"})
    with pytest.raises(jm.DataError, match="Iceberg"):
        read_columns("t/data/*/*.parquet")


def test_committed_files_are_read():
    write_spark_output("t", {"t/_started_1": "", "t/_started_2": "", "t/_committed_2": "{}"})
    assert read_column("t/*tid-2*", "id") == [2]
    Path("t/_committed_1").write_text(json.dumps({"added": [], "removed": ["vacuumed.parquet"]}))
    assert read_column("t", "id") == [1, 2]


# Arrow types


@pytest.mark.parametrize("levels", [None, ["yes", "no"]])
def test_polars_categories_have_the_same_levels_everywhere(levels):
    sign = pl.Series(["yes", "no"], dtype=pl.Enum(levels) if levels else pl.Categorical)
    frame = pl.DataFrame({"id": [1, 2], "y": sign})
    frame.write_parquet("a.parquet")
    frame.write_parquet("b.parquet", use_pyarrow=True)
    frame.write_ipc("c.arrow")
    sources = list(map(jm.Files, ["a.parquet", "b.parquet", "c.arrow"]))
    tables = [frame, frame.to_arrow(), *read_whole(open_readers(sources, Wanted("id", {}, ["y"])))]
    for table in tables:
        assert Table.wrap(table, "visits", "id").column("y").levels() == (levels or ["no", "yes"])


@pytest.mark.parametrize(
    "values", [pd.PeriodIndex(["2020-01"], freq="M"), pd.IntervalIndex.from_breaks([0, 1])]
)
def test_extension_types_are_not_read_as_their_storage(standard, values):
    frame = pd.DataFrame({"id": [1], "t": values, "y": 1.0, "trt": 0, "age": 50})
    frame.to_parquet("a.parquet")
    frame.to_feather("a.feather")
    table = pa.table(frame)
    storage = table["t"].chunk(0).storage
    field = pa.field("t", storage.type, metadata={"ARROW:extension:name": "pandas.other"})
    unregistered = table.set_column(1, field, storage)
    pq.write_table(unregistered, "b.parquet")
    for source in (frame, table, unregistered, "a.parquet", "a.feather", "b.parquet"):
        with pytest.raises(jm.DataError, match=r"'t' has the type pandas\..* Convert"):
            standard.predict(source, **CALL)
    labels = Table.wrap(frame.astype({"t": "category"}), "visits", "id").column("t").levels()
    assert labels == [str(values[0])]


def test_a_stata_month_is_not_read_as_its_ordinal():
    pd.DataFrame({"id": [1], "y": pd.Timestamp("2020-04")}).to_stata(
        "a.dta", convert_dates={"y": "tm"}
    )
    with pytest.raises(jm.DataError, match=r"'y' counts periods.*%tm"):
        read_columns("a.dta")


@pytest.mark.parametrize("path", ["int96.parquet", "a.parquet", "a.csv", "a.xlsx", "a.dta"])
def test_an_open_ended_date_is_after_the_landmark(path):
    start, end = datetime.datetime(2020, 1, 1), datetime.datetime(9999, 12, 31)
    table = pa.table({"id": [1], "t": [start], "y": [1.0], "born": [start], "left": [end]})
    pq.write_table(table, "int96.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    pq.write_table(table, "a.parquet")
    table.to_pandas().to_csv("a.csv")
    table.to_pandas().to_stata("a.dta")
    write_workbook("a.xlsx", Data=get_rows(table.to_pandas()))
    predictor = build(origin="born", unit="years", event_time="left", status="dead")
    expected = risks(predictor, table.drop_columns("left"))
    assert_allclose(risks(predictor, path), expected, rtol=0, atol=1e-12, equal_nan=False)
    assert tables_for(predictor.design, path, None)[0].left.astype(str)[0].startswith("9999-12-31")
