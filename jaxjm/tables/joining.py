"""Matches visits to patients by id. Ids are opaque labels, never converted to text or back."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from jaxjm.errors import DataError, listing
from jaxjm.tables.arrow import is_text
from jaxjm.tables.columns import Table
from jaxjm.tables.ids import format_ids, is_fractional
from jaxjm.tables.summary_rows import require_no_labeled_row, require_no_summary_rows


def find_patients(visits: Table, patients: Table) -> Int[np.ndarray, " visits"]:
    """The row of `patients` that each visit belongs to."""
    known, wanted = _complete_ids(patients), _complete_ids(visits)
    require_no_summary_rows(patients, known)
    require_no_labeled_row(visits)
    if wanted.type != known.type and _has_decimal_ids(wanted, known):
        # Arrow's casts to and from decimals round some values, and refuse others that fit.
        known, wanted = (format_ids(ids, patients.id_name) for ids in (known, wanted))
    wanted = _comparable(wanted, known, visits)
    # A patient's visits are usually adjacent, so each run of them is looked up once.
    runs = pc.run_end_encode(wanted)
    found = (
        pc.index_in(pa.concat_arrays([known, runs.values]), value_set=known)
        .fill_null(-1)
        .to_numpy()
    )
    patients.refuse(
        found[: len(known)] != np.arange(len(known)),
        f"The column {patients.id_name!r} of the patients table repeats an id",
        "Keep one row for each patient.",
    )
    who = np.repeat(found[len(known) :], np.diff(runs.run_ends.to_numpy(), prepend=0))
    if (who < 0).any():
        require_no_summary_rows(visits, wanted.filter(who < 0))
    visits.refuse(
        who < 0,
        f"The {visits.title} table has an id in {visits.id_name!r} that is not in the patients "
        "table,",
        f"Add those patients, or remove their {visits.title}. "
        f"The patients' ids start {known[:3].to_pylist()}.",
    )
    return who


def first_rows(visits: Table) -> Int[np.ndarray, " patients"]:
    """The row of each patient's first appearance."""
    codes = _complete_ids(visits).dictionary_encode().indices.to_numpy()
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def grouped(
    rows: Int[np.ndarray, " rows"], who: Int[np.ndarray, " visits"]
) -> Int[np.ndarray, " rows"]:
    """The increasing rows, reordered so that each patient's are together."""
    owners = who[rows]
    if (owners[1:] >= owners[:-1]).all():
        return rows
    # Sorting packed pairs is many times faster than a stable argsort.
    return np.sort(owners.astype(np.int64) << 32 | rows) & (2**32 - 1)


def ids_of(table: Table) -> pa.Array:
    """Some may be missing."""
    ids = table.column(table.id_name).values
    if pa.types.is_nested(ids.type):
        raise DataError(f"The column {table.id_name!r} holds {ids.type} values. Make each id text.")
    return ids


def missing_rows(ids: pa.Array) -> Int[np.ndarray, " rows"]:
    return np.flatnonzero(ids.is_null(nan_is_null=True).to_numpy(zero_copy_only=False))


def refuse_missing_ids(title: str, id_name: str, count: int, rows: np.ndarray) -> None:
    """`rows` are at least the first few of the `count` that have no id."""
    if count:
        raise DataError(
            f"The column {id_name!r} of the {title} table is missing in {count:,} row(s) "
            f"(counting from 1: {listing((rows[:10] + 1).tolist())}). "
            "Fill in those ids, or remove the rows."
        )


def _complete_ids(table: Table) -> pa.Array:
    missing = missing_rows(ids := ids_of(table))
    refuse_missing_ids(table.title, table.id_name, len(missing), missing)
    return ids.cast(pa.large_string()) if is_text(ids) or pa.types.is_null(ids.type) else ids


def _has_decimal_ids(*id_arrays: pa.Array) -> bool:
    """Whether all of `id_arrays` are numeric, and at least one is decimal."""
    id_types = [ids.type for ids in id_arrays]
    are_numeric = all(is_fractional(x) or pa.types.is_integer(x) for x in id_types)
    return are_numeric and any(map(pa.types.is_decimal, id_types))


def _comparable(wanted: pa.Array, known: pa.Array, table: Table) -> pa.Array:
    """The visits' ids in the patients' type, if no id changes on the way."""
    if not len(wanted):
        return known[:0]
    try:
        if is_text(wanted) == is_text(known) or not len(known):
            return wanted.cast(known.type)
    except pa.ArrowException:
        pass
    require_no_summary_rows(table, wanted)
    visit_kind, patient_kind = (
        f"{'text' if is_text(ids) else ids.type} ({listing(pc.unique(ids[:100])[:3].to_pylist())})"
        for ids in (wanted, known)
    )
    raise DataError(
        f"The column {table.id_name!r} is {visit_kind} in the {table.title} table, but "
        f"{patient_kind} in the patients table. Give both the same type; text keeps leading zeros."
    )
