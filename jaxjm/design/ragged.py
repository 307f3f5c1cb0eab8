"""Rows grouped by patient, and padded on demand. Memory follows the number of rows."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxjm.kernels import Changes, Patients, Visits

NARROWEST = 8
WIDENING = 4


@dataclass(frozen=True)
class Ragged:
    """Times and values in order of patient. With no row at all, it holds one filler."""

    times: Float[np.ndarray, " rows"]
    values: Float[np.ndarray, " rows"]
    extra: Float[np.ndarray, " rows"] | None
    starts: Int[np.ndarray, " patients"]
    counts: Int[np.ndarray, " patients"]

    @staticmethod
    def of(
        counts: np.ndarray, times: np.ndarray, values: np.ndarray, extra: np.ndarray | None = None
    ) -> "Ragged":
        if not len(times):
            times, values, extra = np.zeros(1), np.zeros(1), None if extra is None else np.zeros(1)
        return Ragged(times, values, extra, np.cumsum(counts) - counts, counts)

    @property
    def owners(self) -> Int[np.ndarray, " rows"]:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @property
    def lasts(self) -> Int[np.ndarray, " patients"]:
        """Each patient's last row. For a patient with none, it is some other row."""
        return (self.starts + self.counts - 1).clip(0)

    def taken(
        self, rows: Int[np.ndarray, " rows"], counts: Int[np.ndarray, " patients"]
    ) -> "Ragged":
        extra = None if self.extra is None else self.extra[rows]
        return Ragged.of(counts, self.times[rows], self.values[rows], extra)

    def in_time_order(self) -> "Ragged":
        """Rows at one time are ordered by value, so that the table's own order does not matter."""
        owners = self.owners
        times, values = self.times[: len(owners)], self.values[: len(owners)]
        if ((np.diff(times) > 0) | (np.diff(owners) > 0)).all():
            return self
        return self.taken(np.lexsort((values, times, owners)), self.counts)

    def without(self, dropped: Bool[np.ndarray, " rows"]) -> "Ragged":
        rows = np.flatnonzero(~dropped)
        return self.taken(rows, np.bincount(self.owners[rows], minlength=len(self.counts)))

    def latest(self, who: np.ndarray, times: np.ndarray) -> Int[np.ndarray, " queries"]:
        """Of rows in time order, each patient's last at or before that time, or else -1."""
        owners = self.owners
        # Complex numbers sort by their real part first.
        keys = owners + 1j * self.times[: len(owners)]
        last = np.searchsorted(keys, who + 1j * times, "right") - 1
        return np.where(last >= self.starts[who], last, -1)

    def padded(self, rows: Int[np.ndarray, " rows"], width: int) -> Visits:
        slots = np.arange(width)
        index, mask = self.starts[rows, None] + slots, slots < self.counts[rows, None]
        times, values = (x.take(index, mode="clip") for x in (self.times, self.values))
        extra = None if self.extra is None else self.extra.take(index, mode="clip")
        return Visits(times, values, mask, extra)


@dataclass(frozen=True)
class Histories:
    """Every patient's coded record. `changes` has an entry for each covariate, if any varies."""

    covariates: Float[np.ndarray, "patients covariates"]
    markers: tuple[Ragged, ...]
    recurrences: tuple[Ragged, ...]
    changes: tuple[Ragged, ...]
    entry: Float[np.ndarray, "patients 1"] | None
    n_visits: Int[np.ndarray, " patients"]
    extrapolated: Bool[np.ndarray, " patients"]

    @property
    def lists(self) -> tuple[Ragged, ...]:
        """Every list of rows. The changes all share their times, and count once."""
        return (*self.markers, *self.recurrences, *self.changes[:1])

    @cached_property
    def lengths(self) -> Int[np.ndarray, " patients"]:
        """The longest list of rows that each patient has."""
        counts = (own.counts for own in self.lists)
        return reduce(np.maximum, counts, np.zeros(len(self.covariates), int))

    def take(self, rows: Int[np.ndarray, " rows"], narrowest: int = NARROWEST) -> Patients:
        """These patients, padded to the width class of their longest history."""
        width = int(width_class(self.lengths[rows].max(initial=narrowest)))
        return self.with_visits(rows, width, tuple(m.padded(rows, width) for m in self.markers))

    def with_visits(self, rows: Int[np.ndarray, " rows"], width: int, visits: tuple) -> Patients:
        def times(ragged: Ragged, filler: float) -> np.ndarray:
            padded = ragged.padded(rows, width)
            return np.where(padded.mask, padded.times, filler)

        changes = None
        if self.changes:
            values = tuple(own.padded(rows, width).values for own in self.changes)
            changes = Changes(times(self.changes[0], np.inf), values)
        recurrences = tuple(times(own, 0) for own in self.recurrences)
        entry = None if self.entry is None else self.entry[rows]
        return Patients(self.covariates[rows], visits, recurrences, changes, entry)

    def covariates_at(self, who: np.ndarray, times: np.ndarray) -> Float[np.ndarray, "rows _"]:
        found = self.covariates[who]
        if self.changes:
            last = self.changes[0].latest(who, times)
            changed = last >= 0
            found[changed] = np.column_stack([x.values[last[changed]] for x in self.changes])
        return found

    def in_time_order(self) -> "Histories":
        return replace(self, markers=tuple(own.in_time_order() for own in self.markers))

    def without(self, dropped: list[np.ndarray]) -> "Histories":
        """Less those rows of each marker."""
        return replace(self, markers=tuple(map(Ragged.without, self.markers, dropped)))

    def measurements(self) -> tuple[np.ndarray, ...]:
        """Each one's patient, marker, time and value, by marker; and their order by patient."""
        owners = [own.owners for own in self.markers]
        parts = [
            (who, np.full(len(who), k), own.times[: len(who)], own.values[: len(who)])
            for k, (who, own) in enumerate(zip(owners, self.markers, strict=True))
        ]
        columns = list(map(np.concatenate, zip(*parts, strict=True)))
        return *columns, np.argsort(columns[0], kind="stable")

    def visits(self) -> tuple[Int[np.ndarray, " visits"], Float[np.ndarray, " visits"]]:
        """Whose each visit with a measurement is, and its time. Both are in order."""
        return distinct_times(*((own.owners, own.times) for own in self.markers))


def distinct_times(*parts: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of a patient and a time once, in order. Times past the last owner are fillers."""
    who = np.concatenate([owners for owners, _ in parts])
    times = np.concatenate([own[: len(owners)] for owners, own in parts])
    steps = np.diff(who)
    if ((steps > 0) | ((steps == 0) & (np.diff(times) > 0))).all():
        return who, times
    order = np.lexsort((times, who))
    who, times = who[order], times[order]
    is_new = np.append(True, (np.diff(who) > 0) | (np.diff(times) > 0))
    return who[is_new], times[is_new]


def by_width(
    rows: Int[np.ndarray, " rows"], counts: Int[np.ndarray, " rows"], narrowest: int = NARROWEST
) -> dict[int, Int[np.ndarray, " _"]]:
    """Groups rows into a few width classes, so that one long history pads nobody else."""
    classes = width_class(np.arange(counts.max(initial=0) + 1).clip(min=narrowest))
    widths = classes[counts]
    groups = {int(width): rows[widths == width] for width in np.unique(classes)}
    return {width: members for width, members in groups.items() if len(members)}


def width_class(counts: np.ndarray) -> np.ndarray:
    widths = NARROWEST * WIDENING ** np.arange(16)
    return widths[np.searchsorted(widths, counts)]
