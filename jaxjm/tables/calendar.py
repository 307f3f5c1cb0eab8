"""Calendar dates, as times since each patient's origin."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from jaxjm.errors import ArgumentError, DataError
from jaxjm.tables.columns import Column
from jaxjm.tables.dates import YEAR_FIRST, read_instants

DAY = 86_400e6
# In microseconds, which float64 counts exactly for 285 years either side of 1970.
UNITS = {
    "years": 365.25 * DAY,
    "months": 365.25 * DAY / 12,
    "weeks": 7 * DAY,
    "days": DAY,
    "hours": 3600e6,
    "minutes": 60e6,
    "seconds": 1e6,
}


@dataclass(frozen=True)
class Calendar:
    """`origins` are microseconds since 1970. Times with a zone cannot be mixed with others."""

    origins: Float[np.ndarray, " patients"]
    unit: float
    has_zone: bool

    def instants(self, column: Column) -> Float[np.ndarray, " rows"]:
        found, has_zone = read_instants(column)
        if has_zone != self.has_zone and not np.isnan(found).all():
            raise DataError(
                f"Only one of the column {column.name!r} and the origin has a time zone. "
                "Give both one, or neither."
            )
        return found

    def since_origin(self, instants: np.ndarray, who: Any = slice(None)) -> np.ndarray:
        return (instants - self.origins[who]) / self.unit

    def on(self, name: str, date: Any) -> Float[np.ndarray, " patients"]:
        """Each patient's time on one date, which is the argument `name`."""
        import pandas as pd  # slow to import, and the kernels do not need it

        if isinstance(date, str) and not re.match(YEAR_FIRST, date):
            raise ArgumentError(f"{name} has the date {date!r}. Write it as 2020-04-03.")
        stamp = pd.to_datetime(date, errors="coerce")
        if stamp is pd.NaT or (len(self.origins) and (stamp.tzinfo is not None) != self.has_zone):
            raise ArgumentError(
                f"{name} must be a real date, with a time zone only if the origin has one, but is "
                f"{date!r}."
            )
        return self.since_origin(stamp.to_datetime64().astype("datetime64[us]").astype(float))

    def dates(self, times: np.ndarray, who: Any = slice(None)) -> pa.Array:
        instants = np.round(times * self.unit) + self.origins[who]
        return pa.array(
            instants.astype(np.int64), pa.timestamp("us", "UTC" if self.has_zone else None)
        )
