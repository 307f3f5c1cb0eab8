"""What the text of a CSV cell means: a label, a number, or nothing."""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jaxjm.files.wanted import Wanted
from jaxjm.tables.arrow import is_text
from jaxjm.tables.columns import spelt_numbers

POINT_NUMBER = r"^\s*[+-]?\d*\.\d+\s*$"
WHOLE_NUMBER = r"^(0|-?[1-9]\d{0,17})$"
FORMULA_START = r"^[=+\-@\t\r]"


def changed(table: pa.Table, names: Collection[str], change: Callable[[Any], Any]) -> pa.Table:
    return pa.table({n: change(table[n]) if n in names else table[n] for n in table.column_names})


def trimmed(column: pa.ChunkedArray, labels: Collection[Any] = ()) -> pa.ChunkedArray:
    """Without outer spaces. Empty text is missing, and so is R's NA unless it is a label."""
    text = pc.utf8_trim_whitespace(column)
    missing = pc.is_in(text, pa.array([""] if "NA" in labels else ["", "NA"]))
    return pc.if_else(missing, None, text) if pc.any(missing).as_py() else text


def as_labels(column: pa.ChunkedArray, labels: Collection[Any]) -> pa.ChunkedArray:
    """A label may have a decimal comma, or the apostrophe that keeps it from being a formula."""
    column, texts = trimmed(column, labels), [x for x in labels if isinstance(x, str)]
    others = {f"'{x}": x for x in texts if re.match(FORMULA_START, x)}
    others |= {x.replace(".", ","): x for x in texts if re.match(POINT_NUMBER, x)}
    if not (others := {spelt: x for spelt, x in others.items() if spelt not in texts}):
        return column
    meant = pa.array(others.values()).take(pc.index_in(column, pa.array(list(others))))
    return pc.coalesce(meant, column)


def clean_labels(table: pa.Table, column_schema: Wanted) -> pa.Table:
    """Apply `as_labels` to the id column, and to each column that has text labels."""
    for name, labels in {column_schema.id: (), **column_schema.labels}.items():
        table = changed(table, [name], partial(as_labels, labels=labels))
    return table


def as_codes(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Codes such as 01, or 250.1 and 250.10, stay text: as numbers they could merge."""
    text = trimmed(column.cast(pa.string()))
    are_whole = pc.all(pc.match_substring_regex(text, WHOLE_NUMBER)).as_py()
    return text.cast(pa.int64()) if are_whole else text


def as_numbers(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Unless some cell is no number."""
    if not is_text(column):
        return column
    numbers, wrong = spelt_numbers(column)
    if pc.any(wrong).as_py():
        return trimmed(column)
    try:
        return numbers.cast(pa.int64())  # so that a level is named 2, and not 2.0
    except pa.ArrowInvalid:
        return numbers
