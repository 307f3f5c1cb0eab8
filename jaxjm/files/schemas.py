"""The types and levels of columns in an Arrow schema, for Parquet and Feather files."""

from collections.abc import Mapping

import pyarrow as pa

from jaxjm.tables.arrow import has_level_order, is_text, plain, require_supported_field


def get_column_types(fields: Mapping[str, pa.Field]) -> dict[str, pa.DataType]:
    """Return the type in which each field is read. Raise for an unsupported extension type."""
    for field in fields.values():
        require_supported_field(field)
    return {name: _get_value_type(field.type) for name, field in fields.items()}


def has_declared_levels(field: pa.Field) -> bool:
    is_polars_categorical = any(key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or ())
    return has_level_order(field.type) and not is_polars_categorical


def _get_value_type(stored_type: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(stored_type):
        return _get_value_type(stored_type.value_type)
    empty = plain(pa.nulls(0, stored_type))
    return pa.string() if is_text(empty) or stored_type == pa.uuid() else empty.type
