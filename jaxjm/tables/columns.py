"""Columns of pandas, Polars or Arrow tables, read as numbers or as labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

from jaxjm.errors import DataError, InvalidRowsError, listing, suggestion
from jaxjm.tables.arrow import is_text, require_supported_field, to_arrow

Label = str | int | float | bool

NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
DETECTION_LIMIT = r"^\s*([<>]=?|[\x{2264}\x{2265}])\s*[+-]?[.,]?\d"
MISSING_TEXT = ("", "na", "n/a", "#n/a", "nan", "null", ".")
FEW_LABELS = 12
UNKNOWN_LEVEL = "Correct those values, or use a model that has those levels."


@dataclass(frozen=True)
class Table:
    """Some `rows` of a data frame, or all. Other rows are never looked at, whatever they hold."""

    frame: nw.DataFrame[Any]
    title: str
    id_name: str
    rows: Int[np.ndarray, " rows"] | None = None

    @staticmethod
    def wrap(native: Any, title: str, id_name: str) -> "Table":
        try:
            return Table(nw.from_native(native, eager_only=True), title, id_name)
        except nw.exceptions.DuplicateError as error:
            raise DataError(
                f"The {title} table repeats a column name; rename one. {error}"
            ) from None
        except TypeError:
            raise DataError(
                f"The {title} table must be a pandas, Polars or Arrow table, not a "
                f"{type(native).__name__}. Read, collect or convert it first."
            ) from None

    def __contains__(self, name: object) -> bool:
        return name in self.frame.columns

    def __len__(self) -> int:
        return len(self.frame if self.rows is None else self.rows)

    def take(self, rows: Int[np.ndarray, " rows"]) -> "Table":
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def column(self, name: str) -> "Column":
        if name not in self:
            names = list(map(str, self.frame.columns))
            raise DataError(
                f"The {self.title} table has no column {name!r}.{suggestion(name, names)} "
                f"Its columns are {listing(names, 20)}."
            )
        if self.frame.implementation.is_pyarrow():
            require_supported_field(self.frame.to_native().field(name))
        series = self.frame.get_column(name)
        return Column(self, name, to_arrow(series, self.rows, is_id=name == self.id_name))

    def refuse(
        self,
        faulty: Bool[np.ndarray, " rows"],
        fault: str,
        remedy: str,
        row_faults: pa.Array | None = None,
    ) -> None:
        """Raises an error that names some of the patients, if any row is faulty.

        `row_faults` has the text for each faulty row, where `fault` shows other patients' values.
        """
        if faulty.any():
            row_ids = self.column(self.id_name).values.filter(faulty)
            ids = pc.unique(row_ids)
            patients = "1 patient" if len(ids) == 1 else f"{len(ids):,} patients"
            message = f"{fault} for {patients} ({self.id_name} {listing(ids[:10].to_pylist())})."
            if row_faults is None:
                reasons = pa.repeat(pa.scalar(fault.rstrip(","), pa.large_string()), len(ids))
            else:
                reasons = row_faults.take(pc.index_in(ids, value_set=row_ids))
            raise InvalidRowsError(f"{message} {remedy}", ids, reasons)


@dataclass(frozen=True)
class Column:
    table: Table
    name: str
    stored: pa.Array

    @property
    def values(self) -> pa.Array:
        if not pa.types.is_dictionary(self.stored.type):
            return self.stored
        return self.stored.dictionary_decode()

    @property
    def is_categorical(self) -> bool:
        return pa.types.is_dictionary(self.stored.type) or is_text(self.stored)

    @property
    def is_float32(self) -> bool:
        return pa.types.is_float32(self.stored.type)

    @property
    def is_numbers_as_text(self) -> bool:
        """Whether it spells too many numbers to be labels, as when a stray cell made ages text."""
        if not is_text(self.stored):
            return False
        distinct = pc.utf8_trim_whitespace(pc.unique(self.stored).drop_null())
        n_numbers = pc.match_substring_regex(distinct, NUMBER).true_count
        return n_numbers > max(FEW_LABELS, len(distinct) / 2)

    @property
    def is_missing(self) -> Bool[np.ndarray, " rows"]:
        values = self.values
        missing = values.is_null(nan_is_null=True)
        if is_text(values):
            text = pc.utf8_lower(pc.utf8_trim_whitespace(values))
            missing = pc.or_(missing, pc.is_in(text, pa.array(MISSING_TEXT)))
        return missing.to_numpy(zero_copy_only=False)

    def levels(self, *, used_only: bool = False) -> list[Label]:
        """The declared categories in their order, or else the sorted values. A blank is none."""
        if pa.types.is_dictionary(self.stored.type):
            declared = self.stored.dictionary
            if used_only:
                declared = declared.take(pc.unique(self.stored.indices).drop_null().sort())
            return [x for x in declared.to_pylist() if str(x).strip()]
        values = self.stored if is_text(self.stored) or _is_exact(self.stored) else self._floats()
        return sorted(x for x in pc.unique(values).drop_null().to_pylist() if str(x).strip())

    def numbers(self) -> Float[np.ndarray, " rows"]:
        """Float64 values, NaN where missing. Text is accepted where it spells a number."""
        values = self.values
        if is_text(values):
            values = self._parsed(values)
        elif pa.types.is_decimal(values.type):
            values = values.cast(pa.large_string())  # Arrow's direct cast is not correctly rounded
        elif not (_is_exact(values) or pa.types.is_floating(values.type)):
            raise DataError(
                f"The column {self.name!r} holds {values.type} values; the model needs numbers. "
                "Convert it or, for dates, give JointModel(origin=..., unit=...)."
            )
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)

    def codes(
        self, labels: Sequence[Label], remedy: str = UNKNOWN_LEVEL
    ) -> Float[np.ndarray, " rows"]:
        """The position of each value among `labels`, NaN where missing. Any other is an error."""
        if isinstance(labels[0], str):
            values, known = self._text(labels), pa.array(labels, pa.large_string())
        else:
            values, known = self._floats(), pa.array(map(float, labels))
        codes = pc.index_in(values, value_set=known)
        if codes.null_count > values.null_count:
            unknown = pc.and_(codes.is_null(), _is_filled(values))
            self.refuse(
                unknown, f"which the model does not know (it knows {listing(labels, 20)}),", remedy
            )
        return codes.cast(pa.float64()).to_numpy(zero_copy_only=False)

    def _floats(self) -> pa.Array:
        return pa.array(self.numbers(), from_pandas=True)

    def _text(self, labels: Sequence[Label]) -> pa.Array:
        values = self.values
        if not is_text(values) and values.null_count < len(values):
            self.refuse(
                values.is_valid(),
                f"as {values.type} where the model has the text labels {listing(labels, 20)},",
                "Use those labels.",
            )
        return values.cast(pa.large_string())

    def _parsed(self, text: pa.Array) -> pa.Array:
        numbers, wrong = spelt_numbers(text)
        self.refuse(
            pc.and_(wrong, pc.match_substring_regex(text, DETECTION_LIMIT)).fill_null(False)
            if wrong.true_count
            else wrong,
            "which is a detection limit,",
            "Write the limit itself as the value, and give the marker the family "
            "CensoredGaussian(lower=..., upper=...) with that limit.",
        )
        self.refuse(
            wrong,
            "where the model needs numbers,",
            "Correct those values. If the column is categorical, give the model its levels.",
        )
        return numbers

    def refuse(self, faulty: pa.Array, fault: str, remedy: str) -> None:
        if not (mask := faulty.to_numpy(zero_copy_only=False)).any():
            return
        encoded = self.values.filter(faulty).dictionary_encode(null_encoding="encode")
        values, subject = encoded.dictionary.to_pylist(), f"The column {self.name!r} holds"
        texts = [f"{subject} {value!r:.80}, {fault.rstrip(',')}" for value in values]
        row_faults = pa.array(texts, pa.large_string()).take(encoded.indices)
        self.table.refuse(mask, f"{subject} {listing(values)}, {fault}", remedy, row_faults)


def folded(name: str) -> str:
    """A column's name, whatever its letter case and padding."""
    return name.strip().strip('"').casefold()


def spelt_numbers(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The float that each cell spells, and where one is neither a number nor missing."""
    try:
        return text.cast(pa.float64()), pa.repeat(False, len(text))
    except pa.ArrowInvalid:
        text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    text = pc.if_else(pc.is_in(text, pa.array(MISSING_TEXT)), None, text)
    for word, plain in (("^true$", "1"), ("^false$", "0"), ("\N{MINUS SIGN}", "-")):
        text = pc.replace_substring_regex(text, word, plain)
    wrong = pc.invert(pc.match_substring_regex(text, NUMBER)).fill_null(False)
    return pc.if_else(wrong, None, text).cast(pa.float64()), wrong


def _is_filled(values: pa.Array) -> pa.Array:
    if not is_text(values):
        return values.is_valid()
    return pc.not_equal(pc.utf8_trim_whitespace(values), "").fill_null(False)


def _is_exact(values: pa.Array) -> bool:
    return any(
        test(values.type) for test in (pa.types.is_integer, pa.types.is_boolean, pa.types.is_null)
    )
