"""Reads dates, from a date type or from their usual spellings."""

import datetime
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float

from jaxjm.errors import DataError
from jaxjm.tables.arrow import is_text
from jaxjm.tables.columns import MISSING_TEXT, Column

HOURS = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?:\s*[AaPp][Mm])?"
ZONE = r"\s*(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)"
CLOCK = rf"(?:[T :]\s*{HOURS}(?:{ZONE})?)?$"
YEAR_FIRST = r"^\d{4}[-/.]\d\d?[-/.]\d\d?" + CLOCK
TWELVE_HOURS = r"^\d{4}[-/.](?:0?\d|1[0-2])[-/.]\d\d?(?=.*[AaPp][Mm])" + CLOCK
YEAR_LAST = r"^(\d\d?)([-/.])(\d\d?)[-/.]\d{4}" + CLOCK
NAMED_MONTH = r"^(?:\d\d?[- ]?[A-Za-z]{3,9}[- ]?|[A-Za-z]{3,9}\.? \d\d?,? )\d{4}" + CLOCK
PARTS = r"^\s*(\d\d?)[-/.](\d\d?)[-/.](\d{4})(?:[T: ]+|$)"
# By whether the day is first: dates whose month would be past 12.
NO_MONTH = {
    True: r"^\s*\d\d?[-/.](1[3-9]|[2-9]\d)[-/.]\d{4}",
    False: r"^\s*(1[3-9]|[2-9]\d)[-/.]\d\d?[-/.]\d{4}",
}
AS_ISO = "Write dates as 2020-04-03, or give the column a date type."
OPEN_ORDER = "which could have the day or the month first"
STATE_ORDER = (
    "For files, give --dates day-first or month-first, or Files(path, dates=...). Or write dates "
    "as 2020-04-03."
)


@dataclass
class DateOrder:
    """Whether a column's dates, such as 03/04/2020, have the day first, by all that were seen.

    Each part of a large table, judged alone, could be read in another order.
    """

    name: str
    stated: str | None = None
    day_first: bool = False
    month_first: bool = False
    example: str | None = None  # that leaves the order open

    @staticmethod
    def pooled(orders: Sequence["DateOrder"]) -> "DateOrder":
        """Of the parts of one column."""
        return replace(
            orders[0],
            day_first=any(order.day_first for order in orders),
            month_first=any(order.month_first for order in orders),
            example=next((order.example for order in orders if order.example), None),
        )

    @property
    def is_in_doubt(self) -> bool:
        """No date shows the order, or they disagree."""
        return self.stated is None and self.day_first == self.month_first

    def observe(self, column: pa.ChunkedArray) -> None:
        if len(dates := pc.unique(column.filter(pc.match_substring_regex(column, PARTS)))):
            self.observe_text(pc.utf8_trim_whitespace(dates).to_pandas())

    def observe_text(self, text: Any) -> Bool[np.ndarray, " rows"]:
        """Takes a pandas column, and returns the rows whose meaning depends on the order."""
        parts = text.str.extract(YEAR_LAST)
        first, second = (parts[k].astype(float).to_numpy() for k in (0, 2))
        is_open = np.abs(first - second) > 0
        self.day_first |= bool(((first > 12) | (parts[1] == ".")).any())
        self.month_first |= bool((second > 12).any())
        self.example = self.example or next(iter(text[is_open]), None)
        return is_open

    def year_first(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """Once every row has been observed."""
        if self.is_in_doubt:
            if self.example is None:
                return column
            raise DataError(
                f"The column {self.name!r} holds {self.example!r}, {OPEN_ORDER}. {STATE_ORDER}"
            )
        day_first = self.stated == "day-first" if self.stated else self.day_first
        wrong = column.filter(pc.match_substring_regex(column, NO_MONTH[day_first]))
        if len(wrong):
            raise DataError(
                f"The column {self.name!r} holds {wrong[0].as_py()!r}, which is not a date if they "
                f"are {'day' if day_first else 'month'}-first. Correct it, or the option dates."
            )
        return pc.replace_substring_regex(
            column, PARTS, r"\3-\2-\1 " if day_first else r"\3-\1-\2 "
        )


def is_date(value: object) -> bool:
    if isinstance(value, str):
        return any(re.match(form, value) for form in (YEAR_FIRST, YEAR_LAST, NAMED_MONTH))
    return isinstance(value, datetime.date | np.datetime64)


def holds_dates(column: Column) -> bool:
    values = column.values
    if is_text(values):
        return any(is_date(text.strip()) for text in values.drop_null()[:100].to_pylist())
    return pa.types.is_date(values.type) or pa.types.is_timestamp(values.type)


def read_instants(column: Column) -> tuple[Float[np.ndarray, " rows"], bool]:
    """Microseconds since 1970, NaN where missing, and whether they have a time zone."""
    values = column.values
    if is_text(values):
        return _from_text(column)
    if not holds_dates(column):
        column.refuse(
            pc.invert(values.is_null(nan_is_null=True)),
            "where a model with an origin needs dates,",
            f"{AS_ISO} For times that are numbers, leave out origin and unit.",
        )
        return np.full(len(values), np.nan), False
    zone = getattr(values.type, "tz", None)
    counts = values.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64())
    return counts.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), zone is not None


def _from_text(column: Column) -> tuple[np.ndarray, bool]:
    import pandas as pd  # slow to import, and the kernels do not need it

    encoded = pc.utf8_trim_whitespace(column.values).fill_null("").dictionary_encode()
    text, rows = pd.Series(encoded.dictionary.to_pylist(), dtype=object), encoded.indices.to_numpy()
    present, found = ~text.str.lower().isin(MISSING_TEXT).to_numpy(), np.full(len(text), np.nan)

    def refuse(faulty: Any, fault: str, remedy: str = AS_ISO) -> None:
        column.refuse(pa.array(np.asarray(faulty, bool)[rows]), fault, remedy)

    order = DateOrder(column.name)
    is_open = order.observe_text(text)
    refuse(is_open & order.is_in_doubt, f"{OPEN_ORDER},", STATE_ORDER)
    plain = text.replace({r"\s*(?:UTC|GMT)$": "Z", r"(?<=\d{4}):": " "}, regex=True)
    for form, options in (
        (YEAR_FIRST, {"format": "ISO8601"}),
        (TWELVE_HOURS, {"format": "mixed"}),
        (YEAR_LAST, {"format": "mixed", "dayfirst": order.day_first}),
        (NAMED_MONTH, {"format": "mixed"}),
    ):
        chosen = text.str.match(form).to_numpy(bool)
        stamps = pd.to_datetime(plain[chosen], errors="coerce", utc=True, **options)
        instants = stamps.dt.tz_localize(None).to_numpy("datetime64[us]")
        found[chosen] = (instants - np.datetime64(0, "us")) / np.timedelta64(1, "us")
    refuse(present & np.isnan(found), "which is not a date,")
    zoned = text.str.contains(f"{HOURS}{ZONE}$").to_numpy(bool)
    refuse(zoned.any() & present & ~zoned, "with no time zone where other rows have one,")
    return found[rows], bool(zoned.any())
