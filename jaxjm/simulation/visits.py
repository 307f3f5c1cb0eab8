"""The simulated table of visits: measurements as the data would hold them, and any other rows."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int

from jaxjm.design.expressions import Category
from jaxjm.design.inverses import invert
from jaxjm.design.layout import Design
from jaxjm.design.markers import MarkerDesign
from jaxjm.design.measurements import direction, limits, trials
from jaxjm.errors import ModelError
from jaxjm.specification.markers import Binomial, CensoredGaussian
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.results import table_by_patient

MODEL_SCALE = "Pass model_scale=True (--model-scale) to get each marker as its formula has it."


class Rows(NamedTuple):
    """Rows of one kind. Those of other kinds are empty in its columns."""

    who: Int[np.ndarray, " rows"]
    times: Float[np.ndarray, " rows"]
    columns: dict[str, Any]


def trial_counts(design: Design, cohort: Cohort) -> Float[np.ndarray, "patients markers"]:
    """Of each binomial marker, and 1 for the others."""
    each, counts = cohort.one_row_each(), np.ones((cohort.size, len(design.markers)))
    for k, marker in enumerate(design.specification.markers.values()):
        if isinstance(marker.family, Binomial):
            counts[:, k] = trials(marker.family, each, np.ones(cohort.size, bool))
    return counts


def measured_rows(design: Design, cohort: Cohort, drawn: Rows, *, model_scale: bool) -> list[Rows]:
    """From the draws of each marker, by name."""
    columns = {}
    for name, values in drawn.columns.items():
        marker = design.markers[name]
        column, values = (name, values) if model_scale else _as_recorded(name, marker, values)
        if column in columns:
            raise _no_column(name)
        columns[column] = _censored(marker, cohort, drawn.who, values, model_scale)
    if (long := design.specification.long) is None:
        return [drawn._replace(columns=columns)]
    has_text = any(pa.array(values).type == pa.string() for values in columns.values())
    kind = pa.string() if has_text else pa.float64()
    return [
        drawn._replace(
            columns={long.name: pa.repeat(label, len(x)), long.value: pa.array(x).cast(kind)}
        )
        for label, x in columns.items()
    ]


def changed_rows(cohort: Cohort, ended: Float[np.ndarray, " patients"]) -> Rows:
    """The given changes in covariates, up to the end of follow-up."""
    rows = np.flatnonzero(cohort.times <= ended[cohort.who])
    given, names = cohort.visits.take(rows), cohort.model.time_varying
    columns = {name: given.column(name).stored for name in names if name in given}
    return Rows(cohort.who[rows], cohort.times[rows], columns)


def visits_table(cohort: Cohort, parts: list[Rows]) -> Any:
    """In order of patient and time."""
    model, parts = cohort.model, [part for part in parts if part.columns]
    names = [model.id, model.time, *(name for part in parts for name in part.columns)]
    for name in (model.id, model.time, *(event.column for event in model.recurrent.values())):
        if name is not None and names.count(name) > 1:
            raise ModelError(f"The visits would have two columns {name!r}. Rename the marker.")
    who, times, columns = parts[0] if len(parts) == 1 else _merged(parts)
    for event in model.recurrent.values():
        if event.column is not None:
            columns[event.column] = columns[event.column].fill_null(0)
    columns = {model.time: cohort.as_stated(times, who), **columns}
    return table_by_patient(cohort.one_row_each(), who, columns)


def _merged(parts: list[Rows]) -> Rows:
    who, times = (np.concatenate([part[k] for part in parts]) for k in (0, 1))
    order = np.lexsort((times, who))
    table = pa.concat_tables([pa.table(part.columns) for part in parts], promote_options="default")
    columns = {name: table[name].combine_chunks().take(order) for name in table.column_names}
    return Rows(who[order], times[order], columns)


def _as_recorded(name: str, marker: MarkerDesign, values: np.ndarray) -> tuple[str, Any]:
    """The column that the response reads, and its values."""
    if isinstance(response := marker.response, Category):
        return response.name, pa.array(response.levels).take(values.astype(int))
    if (inverse := invert(response, values)) is None:
        raise _no_column(name)
    if n_lost := np.isnan(inverse[1]).sum():
        raise ModelError(
            f"No value of {inverse[0]!r} gives {n_lost:,} of the draws of the marker {name!r}, "
            f"as no square root is negative. {MODEL_SCALE}"
        )
    return inverse


def _no_column(name: str) -> ModelError:
    return ModelError(f"No one column follows from the marker {name!r}. {MODEL_SCALE}")


def _censored(
    marker: MarkerDesign, cohort: Cohort, who: np.ndarray, values: Any, model_scale: bool
) -> Any:
    """A value past a limit is recorded as the limit."""
    if not isinstance(family := marker.marker.family, CensoredGaussian):
        return values
    bounds = np.array(limits(family, cohort.one_row_each(), np.ones(cohort.size, bool)))[:, who]
    return at_limits(marker, bounds, values) if model_scale else np.clip(values, *bounds)


def at_limits(marker: MarkerDesign, bounds: Float[np.ndarray, "2 visits"], values: Any) -> Any:
    """For values of the response, and limits of its column."""
    for side, bound in zip((1, -1), bounds, strict=True):
        limit = marker.response_at(bound)
        past = np.isfinite(bound) & (side * direction(marker, bound) * (limit - values) > 0)
        values = np.where(past, limit, values)
    return values
