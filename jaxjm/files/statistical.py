"""One SAS, Stata or SPSS file's rows. Special and user-defined missing values are null."""

import mmap
import re
from collections.abc import Generator
from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jaxjm.errors import DataError
from jaxjm.files.cells import trimmed
from jaxjm.files.database import BATCH_ROWS
from jaxjm.files.decimal_marks import MarksBySeparator
from jaxjm.files.formats import translate_read_errors
from jaxjm.files.text import detect_encoding
from jaxjm.files.wanted import Wanted
from jaxjm.tables.ids import require_exact_ids

READER_NAMES = {
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
}
# Display formats of dates and timestamps that pyreadstat would return as numbers.
DATE_FORMAT = re.compile(
    r"%-?t?d|(WORDDAT[EX]|MONYY|YYMON|(YYMM|MMYY|YYQ)[CDNPRS]?|YYMMDDC|JULIAN|EURDFDD|EURDFDE"
    r"|NLDATE|MOYR|QYR|WKYR)[\d.]*$"
)
DATETIME_FORMAT = re.compile(r"%-?t[cC]|(NLDATM|EURDFDT|E8601DN)[\d.]*$")
STATA_PERIOD_FORMAT = re.compile(r"%-?t[wmqhb]")
LOSSLESS_ENCODING = "ISO-8859-1"  # maps each byte to one character
XPORT_RECORD_BYTES = 80
XPORT_MEMBER_HEADER = b"HEADER RECORD*******MEMB"


class StatisticalFile:
    """The model's columns are read into memory when the file is opened."""

    def __init__(self, path: Path, column_schema: Wanted) -> None:
        self.path, self.column_schema = path, column_schema
        self._metadata = _read_metadata(path)
        self.header = self._metadata.column_names
        self.found = column_schema.find(path, self.header)
        self.categories: dict[str, list[Any]] = {}
        values = self._read_values()
        self._table = pa.table({x: self._convert_column(x, values[x]) for x in self.found})
        self.types = {field.name: field.type for field in self._table.schema}

    def read_batches(self, database: Any, marks: MarksBySeparator) -> Generator[pa.Table]:
        for offset in range(0, len(self._table), BATCH_ROWS):
            batch = self._table.slice(offset, BATCH_ROWS)
            yield batch.filter(reduce(pc.or_, (column.is_valid() for column in batch.columns)))

    def _read_values(self) -> dict[str, list[Any]]:
        stored_names = {name: self.header[index] for name, index in self.found.items()}
        formats = {
            x: self._metadata.original_variable_types[x] or "" for x in stored_names.values()
        }
        for name, display_format in formats.items():
            if STATA_PERIOD_FORMAT.match(display_format):
                raise DataError(
                    f"In {str(self.path)!r}, the column {name!r} counts periods since 1960 (format "
                    f"{display_format}). In Stata, convert it to a %td date, as with dofm()."
                )
        values, _ = _call_pyreadstat(
            self.path,
            usecols=list(formats),
            extra_date_formats=list(filter(DATE_FORMAT.match, formats.values())),
            extra_datetime_formats=list(filter(DATETIME_FORMAT.match, formats.values())),
        )
        return {name: values[stored_name] for name, stored_name in stored_names.items()}

    def _convert_column(self, name: str, values: list[Any]) -> pa.Array:
        stored_name = self.header[self.found[name]]
        column = pa.array(values, from_pandas=True)
        if pa.types.is_string(column.type):
            if self.path.suffix.lower() == ".xpt":
                column = _decode_transport_text(column, self.path)
            return trimmed(column, self.column_schema.labels.get(name, ()))
        if self._metadata.readstat_variable_types[stored_name] == "float":
            column = column.cast(pa.float32()) if pa.types.is_floating(column.type) else column
        if name == self.column_schema.id and pa.types.is_floating(column.type):
            require_exact_ids(column, name)
        column = _cast_whole_numbers(column)
        return self._apply_value_labels(name, column, self._get_value_labels(stored_name))

    def _get_value_labels(self, stored_name: str) -> dict[float, str]:
        """Return the labels in order of their codes, without those of missing values."""
        labels = self._metadata.variable_value_labels.get(stored_name, {})
        missing_ranges = self._metadata.missing_ranges.get(stored_name, ())
        return {
            code: labels[code].strip()
            for code in sorted(code for code in labels if not isinstance(code, str))
            if not any(bounds["lo"] <= code <= bounds["hi"] for bounds in missing_ranges)
        }

    def _apply_value_labels(self, name: str, codes: pa.Array, labels: dict[float, str]) -> pa.Array:
        """Return labels where the model has text labels or can learn them, or else `codes`."""
        if not labels:
            return codes
        indices = pc.index_in(codes.cast(pa.float64()), pa.array(list(labels), pa.float64()))
        is_fully_labeled = indices.null_count == codes.null_count
        if name == self.column_schema.id:
            # Stata's `encode` numbers the ids of each file anew, so only their labels can match.
            uses_labels = is_fully_labeled and len(set(labels.values())) == len(labels)
        else:
            is_learnable = name in self.column_schema.categorical_names and is_fully_labeled
            uses_labels = is_learnable or bool(self.column_schema.labels.get(name))
        if not uses_labels:
            return codes
        if name != self.column_schema.id:
            self.categories[name] = list(labels.values())
        return pc.coalesce(pa.array(labels.values()).take(indices), codes.cast(pa.string()))


def _read_metadata(path: Path) -> Any:
    suffix = path.suffix.lower()
    # With user_missing, the metadata has the ranges of SPSS's user-defined missing values.
    options = {"user_missing": True} if READER_NAMES[suffix] == "read_sav" else {}
    _, metadata = _call_pyreadstat(path, metadataonly=True, **options)
    if suffix == ".xpt":
        _require_single_dataset(path)
    return metadata


def _call_pyreadstat(path: Path, **options: Any) -> tuple[dict[str, list[Any]], Any]:
    import pyreadstat  # slow to import

    error_types = (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, OverflowError)
    read_file = getattr(pyreadstat, READER_NAMES[path.suffix.lower()])
    if path.suffix.lower() == ".xpt":
        options["encoding"] = LOSSLESS_ENCODING
    with translate_read_errors(path, *error_types):
        return read_file(path, output_format="dict", **options)


def _decode_transport_text(column: pa.Array, path: Path) -> pa.Array:
    """A transport file does not declare its encoding, so `column` was read byte for byte."""
    encoded = column.dictionary_encode()
    raw_values = [text.encode(LOSSLESS_ENCODING) for text in encoded.dictionary.to_pylist()]
    encoding = detect_encoding(b"\n".join([*raw_values, b""]), path)
    return pa.array([value.decode(encoding) for value in raw_values]).take(encoded.indices)


def _require_single_dataset(path: Path) -> None:
    """A transport file has no row count, so pyreadstat reads any bytes up to its end as rows."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        has_several_datasets = content.find(XPORT_MEMBER_HEADER) < content.rfind(
            XPORT_MEMBER_HEADER
        )
        if has_several_datasets or len(content) % XPORT_RECORD_BYTES:
            problem = "holds several data sets" if has_several_datasets else "is truncated"
            raise DataError(f"{str(path)!r} {problem}. Export the table to a file of its own.")


def _cast_whole_numbers(column: pa.Array) -> pa.Array:
    """These formats store integers as floats, but an id or a level is 2, and not 2.0."""
    try:
        return column.cast(pa.int64()) if pa.types.is_floating(column.type) else column
    except pa.ArrowInvalid:
        return column
