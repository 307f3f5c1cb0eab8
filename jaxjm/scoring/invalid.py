"""Separates the patients with invalid rows, so that `on_invalid="flag"` can score the others."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int

from jaxjm.errors import InvalidRowsError
from jaxjm.scoring.question import Answer, Question
from jaxjm.tables.columns import Table
from jaxjm.tables.joining import first_rows
from jaxjm.tables.results import REASON, Flag, Labels, long_table


@dataclass(frozen=True)
class Exclusions:
    """Every patient of the input, and why some were not scored.

    Attributes:
        roster: The ids of the patients in their order, then any that only the visits have.
        reasons: The reason of each roster row; null for a valid patient.
    """

    roster: Table
    reasons: pa.Array

    def build_table(self, inputs: Question, result: Answer, shared_columns: set[str]) -> Any:
        """Return the risks of the valid patients, with flagged rows for the others in between.

        Args:
            inputs: The valid patients, in the order of the roster.
            shared_columns: The window columns that are the same for all patients.
        """
        is_valid = self.reasons.is_null().to_numpy(zero_copy_only=False)

        def scatter_rows(values: np.ndarray, fill_value: Any) -> np.ndarray:
            filled = np.full((len(is_valid), *values.shape[1:]), fill_value, values.dtype)
            filled[is_valid] = values
            return filled

        columns: dict[str, Any] = {}
        for name, column in (inputs.windows() | inputs.get_risk_columns(result)).items():
            if name in shared_columns or name == "event":
                columns[name] = column
            elif isinstance(column, Labels):
                columns[name] = column._replace(
                    codes=scatter_rows(column.codes, Flag.INVALID_INPUT.value)
                )
            else:
                columns[name] = scatter_rows(column, np.nan if column.dtype.kind == "f" else 0)
        rows = np.arange(len(is_valid))[:, None, None]
        columns[REASON] = Labels(self.reasons.fill_null(""), rows)
        return long_table(replace(inputs.cohort, patients=self.roster), rows, **columns)


def exclude_invalid_patients(
    build_inputs: Callable[[Any, Any], Question], visits: Any, patients: Any, id_name: str
) -> tuple[Question, Exclusions]:
    """Call `build_inputs` on the tables, less each patient whose rows make it raise.

    One attempt removes all the patients who fail one check, so the number of attempts is at most
    the number of checks. An error that is not about particular patients is raised.
    """
    tables = [Table.wrap(visits, "visits", id_name)]
    if patients is not None:
        tables.append(Table.wrap(patients, "patients", id_name))
    errors: list[InvalidRowsError] = []
    while True:
        try:
            inputs = build_inputs(visits, patients)
            break
        except InvalidRowsError as error:
            errors.append(error.with_traceback(None))
            row_count = sum(len(x) for x in (visits, patients) if x is not None)
            visits, patients = (_drop_patients(x, id_name, error.ids) for x in (visits, patients))
            if sum(len(x) for x in (visits, patients) if x is not None) == row_count:
                raise
    roster = _build_roster(tables, errors) if errors else inputs.cohort.patients
    reasons = pa.nulls(len(roster), pa.large_string())
    for failure in errors:
        positions = _find_ids(roster, failure.ids)
        reasons = pc.coalesce(reasons, failure.reasons.take(positions))
    return inputs, Exclusions(roster, reasons)


def _find_ids(table: Table, ids: pa.Array) -> pa.Array:
    """Return the position in `ids` of each row's id, or null."""
    values = table.column(table.id_name).values
    if not len(values):
        return pa.nulls(0, pa.int32())
    return pc.index_in(values, value_set=ids.cast(values.type, safe=False))


def _has_ids(table: Table, ids: pa.Array) -> Bool[np.ndarray, " rows"]:
    return _find_ids(table, ids).is_valid().to_numpy(zero_copy_only=False)


def _drop_patients(native: Any, id_name: str, ids: pa.Array) -> Any:
    if native is None:
        return None
    table = Table.wrap(native, "", id_name)
    return table.frame[np.flatnonzero(~_has_ids(table, ids))].to_native()


def _build_roster(tables: list[Table], errors: list[InvalidRowsError]) -> Table:
    visits, id_name = tables[0], tables[0].id_name
    if len(tables) == 1:
        return visits.take(first_rows(visits))
    patients = tables[1]
    is_invalid = np.logical_or.reduce([_has_ids(visits, error.ids) for error in errors])
    candidates = visits.take(np.flatnonzero(is_invalid))
    is_unknown = ~_has_ids(candidates, patients.column(id_name).values)
    if not is_unknown.any():
        return patients
    unknown = candidates.take(np.flatnonzero(is_unknown))
    return _append_ids(patients, unknown, first_rows(unknown))


def _append_ids(patients: Table, visits: Table, rows: Int[np.ndarray, " rows"]) -> Table:
    """Return a table of the patients' ids, followed by those of the visits' `rows`."""
    name, backend = patients.id_name, patients.frame.implementation
    ids = patients.column(name).values
    extra_ids = visits.take(rows).column(name).values
    ids = pa.concat_arrays([ids, extra_ids.cast(ids.type)]) if len(ids) else extra_ids
    return replace(patients, frame=nw.from_arrow(pa.table({name: ids}), backend=backend))
