"""A cohort: the visits joined to their patients, and cut at each patient's landmark."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Float, Int

from jaxjm.errors import ArgumentError, DataError, listing, suggestion
from jaxjm.specification.joint import Specification
from jaxjm.tables import dates
from jaxjm.tables.calendar import UNITS, Calendar
from jaxjm.tables.columns import Column, Table
from jaxjm.tables.joining import find_patients, first_rows, grouped
from jaxjm.tables.policy import DEFAULT_POLICY, InputPolicy


@dataclass(frozen=True)
class Cohort:
    """`who` gives each visit's row in `patients`. After `until`, visits are grouped by patient.

    Without a table of its own, `patients` is one row of the visits for each patient. `whole` is the
    cohort before any visit was set aside for coming after the `landmark`.
    """

    visits: Table
    patients: Table
    who: Int[np.ndarray, " visits"]
    times: Float[np.ndarray, " visits"]
    model: Specification
    has_patients_table: bool
    float32_times: bool
    policy: InputPolicy
    calendar: Calendar | None = None
    whole: "Cohort | None" = None
    landmark: Float[np.ndarray, " #patients"] | None = None

    @staticmethod
    def join(
        visits: Any, patients: Any, model: Specification, policy: InputPolicy = DEFAULT_POLICY
    ) -> "Cohort":
        separate, visits = patients is not None, Table.wrap(visits, "visits", model.id)
        patients = (
            Table.wrap(patients, "patients", model.id)
            if separate
            else visits.take(first_rows(visits))
        )
        who, column = find_patients(visits, patients), visits.column(model.time)
        cohort = Cohort(
            visits, patients, who, np.empty(0), model, separate, column.is_float32, policy
        )
        if calendar := cohort._read_calendar():
            times = calendar.since_origin(calendar.instants(column), who)
        else:
            times = column.numbers()
        visits.refuse(np.isinf(times), f"The visit time {model.time!r} is infinite", "Correct it.")
        return replace(cohort, times=times, calendar=calendar)

    @staticmethod
    def unvisited(patients: Any, model: Specification) -> "Cohort":
        """Patients alone, with an empty table of visits of the same kind."""
        ids = Table.wrap(patients, "patients", model.id).frame.select(model.id).head(0)
        times = nw.new_series(model.time, [], nw.Float64, backend=ids.implementation)
        return Cohort.join(ids.with_columns(times).to_native(), patients, model)

    @property
    def size(self) -> int:
        return len(self.patients)

    @property
    def time_name(self) -> str:
        return self.model.time

    @cached_property
    def entries(self) -> Float[np.ndarray, " patients"]:
        """When each patient came under observation. It is 0 where nothing needs the column."""
        name, is_needed = self.model.entry, self.model.recurrent or self.model.time_varying
        if self.model.truncation == "conditional" and not self.has(name):
            raise DataError(
                f"Neither table has the entry column {name!r}. With truncation='conditional', "
                "each hazard runs from the patient's own entry: add that column to the patients."
            )
        if name is None or not (is_needed or self.has(name)):
            return np.zeros(self.size)
        times = self.complete(name, self.times_in(name))
        self.require_sizes(times, f"The entry time {name!r}", "a time")
        own = self.times if self.whole is None else self.whole.times
        if self.float32_times or self.covariate_column(name).is_float32:  # ties stay ties
            who = (self.whole or self).who
            tied = own.astype(np.float32) == times[who].astype(np.float32)
            times[who[tied]] = own[tied]
        return times

    @property
    def yet_to_enter(self) -> Bool[np.ndarray, " patients"]:
        if self.landmark is None:
            return np.zeros(self.size, bool)
        return self.landmark < self.entries.astype(self.landmark.dtype)

    def only(self, chosen: Bool[np.ndarray, " patients"]) -> "Cohort":
        """A freshly joined cohort without the other patients, as if they had never been there."""
        return Cohort.join(*self.tables_of(chosen), self.model, self.policy)

    def tables_of(self, chosen: Bool[np.ndarray, " patients"]) -> tuple[Any, Any]:
        """Those patients' rows of a freshly joined cohort's visits, and of any patients table."""
        visits = self.visits.frame[np.flatnonzero(chosen[self.who])].to_native()
        if not self.has_patients_table:
            return visits, None
        return visits, self.patients.frame[np.flatnonzero(chosen)].to_native()

    @property
    def ids(self) -> pa.Array:
        return self.patients.column(self.model.id).values

    @cached_property
    def long_labels(self) -> pa.Array:
        """Which marker each row of a long table is of."""
        assert self.model.long is not None
        labels = self.visits.column(self.model.long.name).values
        return labels.cast(pa.large_string()).fill_null("")

    def among(self, ids: Sequence[Any]) -> Bool[np.ndarray, " patients"]:
        """Which patients have those ids. One that nobody has is an error."""
        known, wanted = self.ids.to_pylist(), set(ids)
        if unknown := wanted.difference(known):
            raise DataError(
                f"No patient has the {self.model.id} {listing(x for x in ids if x in unknown)}. "
                f"The ids start {listing(known)}."
            )
        return np.array([x in wanted for x in known], bool)

    def one_row_each(self) -> "Cohort":
        """With the patients table as its visits too."""
        return replace(
            self, visits=self.patients, who=np.arange(self.size), times=np.zeros(self.size)
        )

    def as_stated(self, times: np.ndarray, who: Any = slice(None)) -> Any:
        """Those patients' times, as dates if the model has an origin."""
        return times if self.calendar is None else self.calendar.dates(times, who)

    def until(self, landmark: Float[np.ndarray, " #patients"]) -> "Cohort":
        """Sets later visits aside. Those with no time stay, so that they can be reported."""
        cutoff = landmark if len(landmark) == 1 else landmark[self.who]
        whole = replace(self, times=with_ties(self.times, self.float32_times, cutoff))
        rows = grouped(np.flatnonzero(~(whole.times > cutoff)), self.who)
        return replace(whole.take_visits(rows), whole=whole, landmark=landmark)

    def count(self, chosen: Bool[np.ndarray, " visits"]) -> Int[np.ndarray, " patients"]:
        return np.bincount(self.who if chosen.all() else self.who[chosen], minlength=self.size)

    def in_time_order(self, chosen: Bool[np.ndarray, " visits"]) -> Int[np.ndarray, " rows"]:
        """The chosen visits, by patient and then by time."""
        rows = np.flatnonzero(chosen)
        who, times = self.who[rows], self.times[rows]
        if ((who[1:] > who[:-1]) | ((who[1:] == who[:-1]) & (times[1:] >= times[:-1]))).all():
            return rows
        return rows[np.lexsort((times, who))]

    def one_per_time(self, chosen: Bool[np.ndarray, " visits"]) -> Bool[np.ndarray, " visits"]:
        """The chosen visits, less any that repeats a patient's time."""
        rows, kept = self.in_time_order(chosen), chosen.copy()
        who, times = self.who[rows], self.times[rows]
        kept[rows[1:]] = (who[1:] != who[:-1]) | (times[1:] != times[:-1])
        return kept

    def require_times(self, chosen: Bool[np.ndarray, " visits"]) -> None:
        self.visits.refuse(
            chosen & np.isnan(self.times),
            f"The visit time {self.time_name!r} is missing",
            "Fill it in, or remove those visits.",
        )

    def require_sizes(
        self, values: Float[np.ndarray, " patients"], subject: str, kind: str
    ) -> None:
        self.patients.refuse(
            (values < 0) | np.isinf(values),
            f"{subject} is negative or infinite",
            f"Give each patient {kind} of 0 or more.",
        )

    def has(self, name: str | None) -> bool:
        """Whether a column about patients is present. The visits' time is never one."""
        return any(name in table for table in self._tables(name))

    def require(self, name: str) -> None:
        if not self.has(name):
            names = [str(c) for table in (self.patients, self.visits) for c in table.frame.columns]
            raise DataError(
                f"Neither table has a column {name!r} about patients.{suggestion(name, names)} "
                f"The columns are {listing(dict.fromkeys(names), 20)}."
            )

    def holds_dates(self, name: str) -> bool:
        return self.calendar is not None and dates.holds_dates(self.covariate_column(name))

    def times_in(self, name: str) -> Float[np.ndarray, " patients"]:
        """Each patient's time in a column, which has dates if the model has an origin."""
        if self.calendar is None:
            return self.per_patient(name, Column.numbers)
        return self.calendar.since_origin(self.per_patient(name, self.calendar.instants))

    def time_on(self, argument: str, date: object) -> Float[np.ndarray, " patients"]:
        if self.calendar is None:
            raise ArgumentError(
                f"{argument} is the date {date!r}, but the model's times are numbers. Give a "
                "number, or use JointModel(origin=..., unit=...)."
            )
        return self.calendar.on(argument, date)

    def covariate_column(self, name: str) -> Column:
        """The column, from the patients table if it is there."""
        self.require(name)
        return next(table for table in self._tables(name) if name in table).column(name)

    def covariate(
        self, name: str, read: Callable[[Column], np.ndarray] = Column.numbers
    ) -> Float[np.ndarray, " patients"]:
        """Each patient's value. A missing one is an error."""
        return self.complete(name, self.per_patient(name, read))

    def complete(self, name: str, values: Float[np.ndarray, " patients"]) -> np.ndarray:
        self.patients.refuse(
            np.isnan(values),
            f"The column {name!r} is missing",
            "Fill it in, or remove those patients.",
        )
        return values

    def per_patient(
        self, name: str, read: Callable[[Column], np.ndarray], chosen: np.ndarray | None = None
    ) -> Float[np.ndarray, " patients"]:
        """A value for each patient, NaN where missing. Only the `chosen` patients' are read."""
        self.require(name)
        values = np.full(self.size, np.nan)
        in_patients = self.has_patients_table and name in self.patients
        if in_patients:
            rows = self.patients if chosen is None else self.patients.take(np.flatnonzero(chosen))
            values[slice(None) if chosen is None else chosen] = read(rows.column(name))
        if name in self.visits and name != self.time_name:
            source = self if in_patients else self._with_first_visits
            source = (
                source if chosen is None else source.take_visits(np.flatnonzero(chosen[source.who]))
            )
            source._merge(name, read(source.visits.column(name)), values)
        return values

    def _tables(self, name: str | None) -> Iterator[Table]:
        if self.has_patients_table:
            yield self.patients
        if name != self.time_name:
            yield self.visits

    def take_visits(self, rows: Int[np.ndarray, " rows"]) -> "Cohort":
        return replace(
            self, visits=self.visits.take(rows), who=self.who[rows], times=self.times[rows]
        )

    @cached_property
    def _with_first_visits(self) -> "Cohort":
        """Adds the first visit of patients with none by the landmark: it holds their covariates."""
        unseen = np.bincount(self.who, minlength=self.size) == 0
        if self.whole is None or self.visits.rows is None or not unseen.any():
            return self
        earliest = np.full(self.size, np.inf)
        np.fmin.at(earliest, self.whole.who, self.whole.times)
        firsts = unseen[self.whole.who] & (self.whole.times == earliest[self.whole.who])
        return self.whole.take_visits(np.append(self.visits.rows, np.flatnonzero(firsts)))

    def _merge(self, name: str, by_visit: np.ndarray, by_patient: np.ndarray) -> None:
        """Fills the gaps in `by_patient` from the visits, which must all agree with it."""
        known = ~np.isnan(by_visit)
        fills = known & np.isnan(by_patient)[self.who]
        by_patient[self.who[fills]] = by_visit[fills]
        differs = known & (by_visit != by_patient[self.who])
        self.visits.refuse(
            differs,
            f"The column {name!r} changes between visits, or differs from the patients table,",
            f"The model takes one value for each patient: {self._get_constancy_hint(name)}",
        )

    def _get_constancy_hint(self, name: str) -> str:
        """What to do about a per-patient column that varies, which depends on its role."""
        model, hint = self.model, "keep it in the patients table alone"
        if name in (model.event_time, model.status, model.entry):
            selection = "first" if name == model.entry else "last"
            return (
                f"if this is a (start, stop] table, take {name!r} from each patient's {selection} "
                "row. Give a patients table with each patient's last stop and status, and drop "
                "those columns from the visits, whose time is then start."
            )
        if name == model.origin:
            return f"{hint}."
        return (
            f"{hint} or, if it is a covariate in a formula and does change, give "
            f"JointModel(time_varying=[{name!r}])."
        )

    def _read_calendar(self) -> Calendar | None:
        if (name := self.model.origin) is None:
            return None
        zones = set()

        def read(column: Column) -> np.ndarray:
            instants, has_zone = dates.read_instants(column)
            zones.add(has_zone)
            return instants

        origins = self.covariate(name, read)
        return Calendar(origins, UNITS[str(self.model.unit)], any(zones))


def with_ties(
    times: Float[np.ndarray, " rows"], were_float32: bool, landmark: Float[np.ndarray, " #rows"]
) -> Float[np.ndarray, " rows"]:
    """Makes times that float32 cannot tell from the landmark equal to it, if either came that way.

    A visit at 4.3 in float32 is 4.3000002, and must still count at landmark 4.3.
    """
    if not were_float32 and landmark.dtype != np.float32:
        return times
    return np.where(times.astype(np.float32) == landmark.astype(np.float32), landmark, times)
