"""Training tables, as the sample that formulas learn their levels and knots from."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool

from jaxjm.design.covariates import reader
from jaxjm.design.expressions import Expression, Label, Variable, evaluate, sources
from jaxjm.design.syntax import quote_name
from jaxjm.errors import DataError, listing
from jaxjm.execution.parts import Parts
from jaxjm.tables.arrow import is_text
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.columns import Column, Table, spelt_numbers
from jaxjm.tables.measurements import has_values, measurement
from jaxjm.tables.paths import Paths

MAX_LEVELS = 500


@dataclass(frozen=True)
class TrainingSample:
    """Time is sampled at the visits where `response` was measured, or without one at all visits.

    With `to_fit`, a declared category that no row has is not a level: nothing could estimate it.
    """

    cohorts: Parts[Cohort]
    response: Expression | None
    to_fit: bool = False

    def levels(self, name: str, *, always: bool) -> list[Label] | None:
        is_response = self.response == Variable(name)
        read = partial(_columns, name, is_response)
        found = zip(*self.cohorts.map(partial(_distinct, read, always)), strict=True)
        pooled = [_pooled(name, parts) for parts in found]
        if not pooled:
            return None
        filled = [k for k, column in enumerate(pooled) if not column.is_missing.all()]
        column, *others = [pooled[k] for k in filled] or pooled
        if is_response and _spells_numbers(column):
            return None
        if not always and (not column.is_categorical or column.is_numbers_as_text):
            return None
        levels = column.levels(used_only=self.to_fit)
        for other in others:
            levels = list(dict.fromkeys([*levels, *other.levels(used_only=self.to_fit)]))
            if not pa.types.is_dictionary(column.stored.type):
                levels.sort(key=lambda level: (isinstance(level, str), level))
        if len(levels) > MAX_LEVELS:
            raise DataError(
                f"The column {name!r} has {len(levels):,} levels ({listing(levels)}), past the "
                f"limit of {MAX_LEVELS}. Make it numeric, or merge levels."
            )
        if self.to_fit and is_text(column.stored):
            _refuse_lookalikes(self.cohorts, lambda cohort: read(cohort)[[*filled, 0][0]], levels)
        return levels

    def values(self, expression: Expression) -> np.ndarray:
        values = np.concatenate(self.cohorts.map(partial(_values, expression, self.response)))
        if not len(values) or not np.isfinite(values).all():
            names = [source.name for source in sources(expression)]
            raise DataError(
                f"A formula learns from a function of {names}, which is empty or not finite. "
                "Correct those values in data=, or the formula."
            )
        return values


def _values(expression: Expression, response: Expression | None, cohort: Cohort) -> np.ndarray:
    if sources(expression) == (Variable(cohort.time_name),):
        measured = has_values(
            cohort, [] if response is None else [s.name for s in sources(response)]
        )
        return evaluate(expression, lambda _: cohort.times[measured & np.isfinite(cohort.times)])
    if varying := [s.name for s in sources(expression) if s.name in cohort.model.time_varying]:
        paths = Paths.of(cohort, varying)
        values = evaluate(expression, reader(cohort, paths))
        return values[paths.changes(values[:, None])]
    return evaluate(expression, reader(cohort))


def _columns(name: str, is_response: bool, cohort: Cohort) -> list[Column]:
    """Wherever a response or a covariate may have values. Time has no levels, and so none."""
    if name == cohort.time_name:
        return []
    if is_response:
        return [measurement(cohort, name)]
    columns = [cohort.covariate_column(name)]
    if name in cohort.model.time_varying and name in cohort.visits:
        columns.append(cohort.visits.column(name))
    return columns


def _distinct(
    read: Callable[[Cohort], list[Column]], always: bool, cohort: Cohort
) -> list[pa.Array]:
    """Of each column. Numbers that form no levels need only show that there are some."""
    columns = read(cohort)
    if always or any(column.is_categorical for column in columns):
        return [pc.unique(column.stored) for column in columns]
    return [column.stored.take(np.flatnonzero(~column.is_missing)[:1]) for column in columns]


def _pooled(name: str, parts: Sequence[pa.Array]) -> Column:
    """A column with every value that the parts have."""
    typed = [own for own in parts if not pa.types.is_null(own.type)] or parts
    if len({own.type for own in typed}) > 1:
        raise DataError(
            f"The column {name!r} is {listing({str(own.type): 0 for own in typed})} in different "
            "partitions. Give it one type, with astype."
        )
    return Table.wrap(pa.table({name: pa.concat_arrays(typed)}), "training", name).column(name)


def _spells_numbers(column: Column) -> bool:
    return not is_text(column.values) or not spelt_numbers(column.values)[1].true_count


def _refuse_lookalikes(
    cohorts: Parts[Cohort], read: Callable[[Cohort], Column], levels: list[Label]
) -> None:
    """Two spellings of one label would split its patients in silence."""
    spellings: dict[str, list[Label]] = {}
    for level in levels:
        plain = unicodedata.normalize("NFKC", str(level)).casefold().strip().rstrip(".\0")
        plain = plain.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        spellings.setdefault(plain, []).append(level)
    for alike in (group for group in spellings.values() if len(group) > 1):
        counts = np.sum(cohorts.map(partial(_count_labels, read, alike)), axis=0)
        cohorts.map(partial(_refuse_label, read, alike, alike[counts.argmin()]))


def _count_labels(
    read: Callable[[Cohort], Column], labels: list[Label], cohort: Cohort
) -> list[int]:
    return [_holds(read(cohort), label).sum() for label in labels]


def _refuse_label(
    read: Callable[[Cohort], Column], alike: list[Label], rarest: Label, cohort: Cohort
) -> None:
    column = read(cohort)
    column.table.refuse(
        _holds(column, rarest),
        f"The column {column.name!r} has the nearly equal labels {listing(alike)}, the rarest",
        "Spell them alike or, if they do differ, write "
        f"C({quote_name(column.name)}, levels=[...]).",
    )


def _holds(column: Column, label: Label) -> Bool[np.ndarray, " rows"]:
    return pc.equal(column.stored, label).fill_null(False).to_numpy(zero_copy_only=False)
