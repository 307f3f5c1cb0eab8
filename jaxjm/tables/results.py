"""Tables of results, in the kind of data frame that the user gave."""

import enum
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pyarrow as pa
from jaxtyping import Int

from jaxjm.errors import ArgumentError
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.columns import Table

COLUMNS = ("landmark", "horizon", "time", "event", "risk", "error", "n_visits", "flag")
BOUNDS = ("lower", "upper")
REASON = "reason"


class Flag(enum.IntFlag):
    """Why a risk is missing, or needs care. The `flag` column has the names, in lower case."""

    EVENT_BY_LANDMARK = enum.auto()
    CENSORED_BEFORE_LANDMARK = enum.auto()
    FOLLOW_UP_ENDED = enum.auto()
    TIME_BEFORE_LANDMARK = enum.auto()
    NUMERICAL_FAILURE = enum.auto()
    TOLERANCE_NOT_MET = enum.auto()
    EXTRAPOLATED = enum.auto()
    EVENT_TIME_MISSING = enum.auto()
    FIT_NOT_CONVERGED = enum.auto()
    LANDMARK_BEFORE_ENTRY = enum.auto()
    OUTSIDE_TRAINING_RANGE = enum.auto()
    IMPLAUSIBLE_VALUE = enum.auto()
    INVALID_INPUT = enum.auto()

    def where(self, mask: np.ndarray | bool) -> Int[np.ndarray, "..."]:
        return np.uint16(self.value) * np.asarray(mask)


NOT_AT_RISK = (
    Flag.EVENT_BY_LANDMARK
    | Flag.CENSORED_BEFORE_LANDMARK
    | Flag.FOLLOW_UP_ENDED
    | Flag.LANDMARK_BEFORE_ENTRY
)


@cache
def _flag_texts() -> pa.Array:
    """The text of every combination of flags, indexed by its bits."""
    texts = [""]
    for name in (str(flag.name).lower() for flag in Flag):
        texts += [f"{text}; {name}" if text else name for text in texts]
    return pa.array(texts, pa.large_string())


class Labels(NamedTuple):
    """A column of text, as positions among its values."""

    values: Sequence[str] | pa.Array
    codes: Int[np.ndarray, "..."]

    @staticmethod
    def along(values: Iterable[str], n_later_axes: int = 0) -> "Labels":
        """Each once, on an axis of its own."""
        names = list(values)
        return Labels(names, np.arange(len(names), dtype=np.int32).reshape(-1, *[1] * n_later_axes))

    @staticmethod
    def of_flags(flags: Int[np.ndarray, "..."]) -> "Labels":
        return Labels(_flag_texts(), flags)


def long_table(cohort: Cohort, who: Int[np.ndarray, "..."], **columns: np.ndarray | Labels) -> Any:
    """A row for each cell of the shape that `who`, the rows of patients, and the columns share."""
    arrays = (x.codes if isinstance(x, Labels) else x for x in columns.values())
    shape = np.broadcast_shapes(who.shape, *map(np.shape, arrays))

    def flat(x: np.ndarray | Labels) -> Any:
        if isinstance(x, Labels):
            return pa.array(x.values, pa.large_string()).take(flat(x.codes))
        return x.ravel() if x.shape == shape else np.broadcast_to(x, shape).flatten()

    return table_by_patient(cohort, flat(who), {name: flat(x) for name, x in columns.items()})


def table_like(cohort: Cohort, rows: list[dict[str, Any]], names: Sequence[str]) -> Any:
    """A short table with no id, of the same kind as the visits."""
    columns = {
        name: pa.array(np.array([row[name] for row in rows]), from_pandas=True) for name in names
    }
    return nw.from_arrow(pa.table(columns), backend=cohort.visits.frame.implementation).to_native()


def flag_text(flags: int) -> str:
    return _flag_texts()[int(flags)].as_py()


def table_by_patient(
    cohort: Cohort, rows: Int[np.ndarray, " rows"], columns: dict[str, Any]
) -> Any:
    """The ids of those rows of the patients, then the columns: NumPy or Arrow arrays."""
    if cohort.model.id in columns:
        raise ArgumentError(f"This result has its own column {cohort.model.id!r}. Rename the id.")
    kind = cohort.visits.frame.implementation
    build = _as_pandas if kind.is_pandas() else _through_arrow
    return build(cohort.patients.take(rows), columns, kind)


def with_columns(table: Table, columns: dict[str, Any]) -> Any:
    """A copy of a whole table, with these NumPy or Arrow arrays added or replaced."""
    added = nw.from_arrow(pa.table(columns), backend=table.frame.implementation)
    return table.frame.with_columns(*added.iter_columns()).to_native()


def _as_pandas(owners: Table, columns: dict[str, Any], kind: Any) -> Any:
    """Built directly, since Arrow would copy each column and could change the ids' type."""
    ids = (
        owners.frame.get_column(owners.id_name).to_pandas().take(owners.rows).reset_index(drop=True)
    )
    columns = {name: c.to_pandas() if isinstance(c, pa.Array) else c for name, c in columns.items()}
    return kind.to_native_namespace().DataFrame({owners.id_name: ids, **columns}, copy=False)


def _through_arrow(owners: Table, columns: dict[str, Any], kind: Any) -> Any:
    """Missing risks become nulls."""
    name = owners.id_name
    arrays = {
        n: c if isinstance(c, pa.Array) else pa.array(c, from_pandas=True)
        for n, c in columns.items()
    }
    if kind.is_polars() and owners.frame.implementation is kind:  # Arrow would lose some types
        ids = owners.frame.get_column(name)[np.asarray(owners.rows)]
        return (
            nw.from_arrow(pa.table(arrays), backend=kind)
            .with_columns(ids)[[name, *arrays]]
            .to_native()
        )
    table = pa.table({name: owners.column(name).stored, **arrays})
    return nw.from_arrow(table, backend=kind).to_native()
