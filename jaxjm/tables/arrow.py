"""Any column of a data frame as one plain Arrow array."""

from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa
from jaxtyping import Int

from jaxjm.errors import DataError, listing

# Extension types whose storage has the same meaning as their values.
TRANSPARENT_EXTENSIONS = ("arrow.bool8", "arrow.json", "arrow.uuid")
EXTENSION_HINTS = {
    "pandas.period": "Convert it to dates with .dt.to_timestamp(), or to text with .astype(str).",
    "pandas.interval": "Convert it to numbers with .array.mid, or to text with .astype(str).",
}
MAX_STRING_BYTES = 2**31 - 1


def to_arrow(
    series: nw.Series[Any], rows: Int[np.ndarray, " rows"] | None, *, is_id: bool
) -> pa.Array:
    """The chosen rows, or all. What the other rows hold does not matter."""
    if series.implementation.is_polars() and series.dtype == nw.Categorical:
        series = series.cast(nw.String)  # its categories have no order of their own
    try:
        # Narwhals would join an Arrow column's chunks, which fails for text past 2 GiB.
        stored = series.to_native() if series.implementation.is_pyarrow() else series.to_arrow()
        values = plain(stored)
    except (pa.ArrowException, OverflowError):
        if not series.implementation.is_pandas():
            raise DataError(
                f"The column {series.name!r} is {series.dtype}. Make it numbers or text."
            ) from None
        objects = series.to_native()
        return _from_objects(objects if rows is None else objects.iloc[rows], is_id=is_id)
    if pa.types.is_timestamp(values.type) and series.dtype == nw.Object and not is_id:
        # Arrow would give every row the time zone of the first.
        values = plain(pa.array(series.to_native().astype("string"), from_pandas=True))
    is_dictionary = pa.types.is_dictionary(stored.type)
    value_type = stored.type.value_type if is_dictionary else stored.type
    is_labeled = pa.types.is_struct(value_type) or isinstance(value_type, pa.BaseExtensionType)
    if is_dictionary and is_labeled and series.implementation.is_pandas():
        # Periods, or intervals from pandas.cut, which formulas know by their text.
        labels = list(map(str, series.to_pandas().cat.categories))
        values = pa.DictionaryArray.from_arrays(values.indices, labels)
    else:
        require_supported_field(pa.field(str(series.name), stored.type))
    if is_dictionary and not has_level_order(values.type):
        values = values.dictionary_decode()
    if rows is None:
        return values
    # `rows` may repeat, as a result repeats an id for each horizon.
    return _widen_text(values, len(rows) / max(1, len(values))).take(rows)


def require_supported_field(field: pa.Field) -> None:
    """Raise for an extension type whose storage is not its values, such as a Period's ordinals.

    A type that no library has registered appears only in the field's metadata.
    """
    value_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    unregistered_name = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    extension_name = getattr(value_type, "extension_name", unregistered_name)
    if extension_name and extension_name not in TRANSPARENT_EXTENSIONS:
        hint = EXTENSION_HINTS.get(extension_name, "Convert it to numbers, dates or text.")
        raise DataError(f"The column {field.name!r} has the type {extension_name}. {hint}")


def has_level_order(data_type: pa.DataType) -> bool:
    """Whether `data_type` is a dictionary whose order the user declared.

    A Polars `Categorical` has its dictionary in order of first appearance. In Arrow it is
    unordered with uint32 indices, whereas pandas and R use signed indices.
    """
    return pa.types.is_dictionary(data_type) and (
        data_type.ordered or data_type.index_type != pa.uint32()
    )


def is_text(values: pa.Array) -> bool:
    return pa.types.is_string(values.type) or pa.types.is_large_string(values.type)


def plain(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One chunk, without the newer layouts that Arrow's functions do not all take."""
    if isinstance(values, pa.ChunkedArray):
        return plain(_widen_text(values).combine_chunks())
    if isinstance(values, pa.ExtensionArray):
        return plain(values.storage)
    if pa.types.is_dictionary(values.type):
        dictionary = plain(values.dictionary)
        return pa.DictionaryArray.from_arrays(
            values.indices, dictionary, ordered=values.type.ordered
        )
    return values.cast(pa.large_string()) if pa.types.is_string_view(values.type) else values


def _widen_text(values: pa.Array, repeat_count: float = 1) -> pa.Array:
    """Cast text to `large_string` if `repeat_count` copies of it would overflow `string`."""
    overflows = pa.types.is_string(values.type) and values.nbytes * repeat_count > MAX_STRING_BYTES
    return values.cast(pa.large_string()) if overflows else values


def _from_objects(objects: Any, *, is_id: bool) -> pa.Array:
    """A pandas column of mixed types. It is read as text, except that ids never are."""
    try:
        return plain(pa.array(objects, from_pandas=True))
    except (pa.ArrowException, OverflowError):
        if is_id:
            text_ids = dict.fromkeys(x for x in objects if isinstance(x, str))
            raise DataError(
                f"The column {objects.name!r} mixes text and numbers, or holds numbers past "
                f"64 bits; its text ids are [{listing(text_ids)}]. Remove any row that is not a "
                "patient, such as a total, or make every id text."
            ) from None
        return plain(pa.array(objects.astype("string"), from_pandas=True))
