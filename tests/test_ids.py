"""Ids match across types and spellings, and a summary row is not a patient."""

import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import jaxjm as jm
from benchmarks import cohorts
from jaxjm.tables.columns import Table
from jaxjm.tables.joining import find_patients
from tests.file_helpers import WRITERS, read_column, read_columns
from tests.helpers import CALL, risks

IDS = [0, 100_000, 123_456_789_012_345]
ID_TYPES = [pa.int64(), pa.float64(), pa.decimal128(15, 0), pa.decimal128(38, 10)]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_id_table(id_type):
    return pa.table({"id": pa.array(map(str, IDS)).cast(id_type)})


@pytest.mark.parametrize("id_type", ID_TYPES, ids=str)
def test_numeric_ids_match_in_any_type_or_spelling(id_type):
    table = build_id_table(id_type)
    pq.write_table(table, "a.parquet")
    for suffix in ("", ".0"):
        Path("b.csv").write_text("id\n" + "".join(f"{x}{suffix}\n" for x in IDS))
        assert read_columns("a.parquet", "b.csv") == [{"id": list(map(str, IDS))}] * 2
    for other_type in ID_TYPES:
        pair = (
            Table.wrap(x, "", "id") for x in (table, build_id_table(other_type).take([2, 0, 1]))
        )
        assert find_patients(*pair).tolist() == [1, 2, 0]


def test_text_ids_change_only_beside_another_spelling():
    for name, text in {"a": "1.0\n2.0", "b": "1\n2", "c": "1.1\n1.10\n1.0\n007"}.items():
        Path(f"{name}.csv").write_text(f"id\n{text}\n")
    assert read_column("[ab].csv", "id") == ["1", "2", "1", "2"]
    assert read_column("a.csv", "id") == ["1.0", "2.0"]
    assert read_column("[bc].csv", "id") == ["1", "2", "1.1", "1.10", "1.0", "007"]


def test_ids_are_never_rounded_to_match():
    Path("b.csv").write_text("id\n1\n")
    for unusable_id, message in ((2.0**53, "rounded"), (np.nan, "'id' is missing")):
        pq.write_table(pa.table({"id": [unusable_id]}), "a.parquet")
        with pytest.raises(jm.DataError, match=message):
            read_columns("a.parquet", "b.csv")
    pair = (Table.wrap(pa.table({"id": [x]}), "visits", "id") for x in (1.4, Decimal(1)))
    with pytest.raises(jm.DataError, match="not in the patients table"):
        find_patients(*pair)


def test_uuid_ids_match_their_text():
    patient_id = uuid.UUID(int=7)
    table = pa.table({"id": pa.array([patient_id.bytes], pa.uuid())})
    pq.write_table(table, "a.parquet")
    with pa.ipc.new_file("a.arrow", table.schema) as writer:
        writer.write(table)
    assert read_columns("a.parquet", "a.arrow") == [{"id": [str(patient_id)]}] * 2


@pytest.mark.slow
def test_text_ids_may_exceed_two_gibibytes(standard):
    row_count = 1100
    rows = {"t": np.linspace(0, 5, row_count), "y": np.ones(row_count)}
    rows |= {"trt": np.zeros(row_count), "age": np.full(row_count, 50)}
    chunks = [pa.table({"id": pa.repeat(x * 2**20, row_count), **rows}) for x in "ab"]
    expected = risks(standard, pa.table({"id": np.ones(row_count), **rows}))
    pq.write_table(table := pa.concat_tables(chunks), "a.parquet", compression="zstd")
    for source in (table, "a.parquet"):
        assert_allclose(risks(standard, source), np.tile(expected, (2, 1)), atol=1e-12)


# Summary rows


def append_row(table, **cells):
    table = table.astype({"id": str})
    return pd.concat([table, pd.DataFrame([table.iloc[0].to_dict() | cells])], ignore_index=True)


@pytest.mark.parametrize(
    "label", ["Total", "TOTAL:", "Grand Total", "7 Total", "Total (n=40)", "Mean", "Summe", "合计"]
)
def test_a_summary_row_is_not_a_patient(standard, tables, label):
    visits, patients = tables
    for arguments in (
        (visits, append_row(patients, id=label)),
        (append_row(visits, id=label), patients),
        (append_row(visits, id=label), patients.astype({"id": str})),
        (pl.from_pandas(append_row(visits.merge(patients), id=label)),),
    ):
        with pytest.raises(jm.DataError, match=r"summary row.*Remove") as error:
            standard.predict(*arguments, **CALL)
        assert repr(label) in str(error.value)


@pytest.mark.parametrize("label_column", ["id", "name"])
@pytest.mark.parametrize("suffix", [".xlsx", ".CSV.GZ", "-utf-16.txt"])
def test_a_summary_row_in_a_file_is_neither_fitted_nor_scored(
    standard, trial, suffix, label_column
):
    visits, patients = trial
    patients = patients.assign(name="A")[["name", *patients]]
    WRITERS[suffix](append_row(patients, **{"id": "400", label_column: "Total"}), f"a{suffix}")
    visits.to_csv("visits.csv")
    with pytest.raises(jm.DataError, match=r"summary row.*'Total'"):
        standard.predict("visits.csv", f"a{suffix}", **CALL)
    with pytest.raises(jm.DataError, match=r"summary row.*'Total'"):
        cohorts.model().fit("visits.csv", f"a{suffix}")


def test_a_summary_row_in_pandas_is_named(standard, tables):
    visits, patients = tables
    summed = patients.copy()
    summed.loc["Total"] = patients.sum()
    mixed = patients.astype({"id": object})
    mixed.loc[len(mixed), "id"] = "Total"
    for table in (summed, mixed):
        with pytest.raises(jm.DataError, match=r"'Total'.*Remove"):
            standard.predict(visits, table, **CALL)


def test_patients_that_resemble_a_summary_row_are_joined():
    ids = ["TOTAL-007", "TOTAL 008", "Max", "Sumner", "SD", "Totaro"]
    table = Table.wrap(
        pd.DataFrame({"surgery": ["Total", "Partial"] * 2 + ["Total"] * 2, "id": ids}), "", "id"
    )
    assert find_patients(table, table).tolist() == list(range(6))
