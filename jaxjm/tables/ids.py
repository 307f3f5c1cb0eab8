"""Converts numeric ids to the text that a CSV file has for them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxjm.errors import DataError

SCIENTIFIC_NUMBER = r"^-?\d(\.\d+)?[eE][+-]\d{1,3}$"
TRAILING_ZEROS = r"^(-?\d+)(?:\.0+|(\.\d*[1-9])0+)$"


def is_fractional(data_type: pa.DataType) -> bool:
    return pa.types.is_floating(data_type) or pa.types.is_decimal(data_type)


def format_ids(ids: pa.Array, column_name: str) -> pa.Array:
    """Return `ids` as `large_string`, with whole numbers as digits: 7.0 is "7", and NaN is null."""
    if not pa.types.is_floating(ids.type):
        text = ids.cast(pa.large_string())
        return normalize_numeric_ids(text, column_name) if is_fractional(ids.type) else text
    require_exact_ids(ids, column_name)
    integers = pc.if_else(pc.equal(pc.floor(ids), ids), ids, None).cast(pa.int64())
    fractions = pc.if_else(pc.less(pc.floor(ids), ids), ids, None)
    return pc.coalesce(integers.cast(pa.large_string()), fractions.cast(pa.large_string()))


def normalize_numeric_ids(text: pa.Array, column_name: str) -> pa.Array:
    """Remove exponents and trailing zeros from `large_string` ids: "7.0" and "7e+00" become "7"."""
    scientific_mask = pc.match_substring_regex(text, SCIENTIFIC_NUMBER)
    if pc.any(scientific_mask).as_py():
        numbers = pc.if_else(scientific_mask, text, None).cast(pa.float64())
        text = pc.coalesce(format_ids(numbers, column_name), text)
    return pc.replace_substring_regex(text, TRAILING_ZEROS, r"\1\2")


def require_exact_ids(ids: pa.Array, column_name: str, limit: float | None = None) -> None:
    """Raise if a floating-point id reaches `limit`, from which distinct integers round alike.

    The default `limit` is 2**53 for float64, and 2**24 for float32.
    """
    limit = limit or 2.0 ** (np.finfo(f"float{ids.type.bit_width}").nmant + 1)
    if (largest_id := pc.max(pc.abs(ids)).as_py() or 0) >= limit:
        raise DataError(
            f"The column {column_name!r} has the id {largest_id:.0f} as a floating-point number. "
            f"From {limit:,.0f} on, such ids are rounded, which can merge patients. Export the "
            "ids from their source as text."
        )
