"""Recognises a spreadsheet's summary rows, such as "Total", which are not patients."""

from collections.abc import Sequence
from typing import Any

import narwhals as nw
import pyarrow as pa
import pyarrow.compute as pc

from jaxjm.errors import DataError, listing
from jaxjm.tables.arrow import is_text
from jaxjm.tables.columns import Table

TOTAL_WORDS = "(sub-?)?total(s|e|es|t)?|totaal|totaux"
# "Min", "Max" and "SD" are left out, since they are also names and initials.
STATISTIC_WORDS = (
    "sum|mean|average|avg|median|count|minimum|maximum|overall|all patients|gesamt|"
    "(gesamt)?(summe|ergebnis)|mittelwert|somme|moyenne|suma|promedio|итого|всего|合计|总计|合計"
)
# Matches "Grand Total", "7 Total", "Total (n=312)" and "Total général", but not "TOTAL-007".
SUMMARY_LABEL = (
    rf"(?i)(^|[\s(*])(({TOTAL_WORDS})(\s+\pL.*)?|{STATISTIC_WORDS})(\s*[:(=].*|[\s.*)]*)$"
)
LABEL_TYPES = (nw.String, nw.Object, nw.Categorical)
TAIL_ROW_COUNT = 100
MIN_SUMMARIZED_ROWS = 2


def require_no_summary_rows(table: Table, ids: pa.Array) -> None:
    """Raise if one of `ids`, or the row label of the last row of `table`, is a summary label."""
    table_name = f"The {table.title} table"
    if is_text(ids):
        candidates = _select_candidates(ids)
        if labels := pc.unique(candidates.filter(_match_labels(candidates))).to_pylist():
            raise DataError(
                f"{table_name} has a summary row, which is not a patient: {table.id_name} "
                f"{listing(labels)}. Remove each such row or, if it is a patient, change its id."
            )
    require_no_labeled_row(table)


def require_no_labeled_row(table: Table) -> None:
    """Raise if the last row has a summary label in its first column, or in a pandas index."""
    frame, label_columns = table.frame, []
    if table.rows is not None:
        return
    if frame.columns[0] != table.id_name and frame[:0, 0].dtype in LABEL_TYPES:
        label_columns.append(frame[-TAIL_ROW_COUNT:, 0].to_list())
    index = nw.maybe_get_index(frame)
    if index is not None and index.name is None and index.dtype.kind == "O":
        label_columns.append(index[-TAIL_ROW_COUNT:].tolist())
    for labels in label_columns:
        ids = frame.get_column(table.id_name)[-TAIL_ROW_COUNT:].to_list()
        check_last_row(labels, ids, f"The {table.title} table", table.id_name)


def check_last_row(
    labels: Sequence[Any], ids: Sequence[Any], table_name: str, id_name: str
) -> None:
    """Raise if the last of `labels` marks a summary row, whose id may be a sum or a count.

    `labels` and `ids` are the first column and the id column of a table's last rows. A row that
    repeats another's label or id is data: "Total" may be a kind of surgery, or a test's name.
    """
    if len(labels) <= MIN_SUMMARIZED_ROWS or not isinstance(label := labels[-1], str):
        return
    is_repeated = any(str(cells[-1]) in map(str, cells[:-1]) for cells in (labels, ids))
    if not is_repeated and _match_labels(pa.array([label])).true_count:
        raise DataError(
            f"{table_name} ends in a summary row, which is not a patient: {label!r}, with "
            f"{id_name} {ids[-1]!r}. Remove that row or, if it is a patient, move it up."
        )


def _select_candidates(ids: pa.Array) -> pa.Array:
    """Exclude ids that end in a digit, except "Total: 312", since `SUMMARY_LABEL` is slow."""
    last_bytes = pc.binary_slice(ids.cast(pa.large_binary()), -1).view(pa.large_string())
    starts_with_total = pc.or_(pc.starts_with(ids, "Total"), pc.starts_with(ids, "TOTAL"))
    return ids.filter(pc.or_(starts_with_total, pc.invert(pc.ascii_is_decimal(last_bytes))))


def _match_labels(text: pa.Array) -> pa.Array:
    return pc.match_substring_regex(text, SUMMARY_LABEL)
