"""Dask data frames, as pairs of pandas tables that each hold whole patients."""

import sys
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import UInt64

from jaxjm.cluster.survey import Agreement, Survey, agree, ids_in
from jaxjm.files.wanted import Wanted
from jaxjm.tables.arrow import is_text
from jaxjm.tables.columns import Table

KEY = "_jaxjm_key"


def is_dask(table: object) -> bool:
    frames = sys.modules.get("dask.dataframe")
    return frames is not None and isinstance(table, frames.DataFrame)


def aligned(visits: Any, patients: Any, wanted: Wanted) -> list[Any]:
    """A Delayed `(visits, patients)` for each partition, in order of id. Nothing is computed.

    Either table may be one in memory, and `patients` may be None. A pair may be empty. Columns
    that are not wanted keep only their names. Compute the pairs together: they share a shuffle.
    """
    import dask

    given = {"visits": visits} if patients is None else {"visits": visits, "patients": patients}
    size = max(table.npartitions for table in given.values() if is_dask(table))
    frames = {title: narrowed(table, title, wanted) for title, table in given.items()}
    surveys = {
        title: [
            dask.delayed(partial(Survey.of, title, wanted))(part)
            for part in frame.to_delayed(optimize_graph=False)
        ]
        for title, frame in frames.items()
    }
    headers = {title: _header(table, title, wanted.id) for title, table in given.items()}
    agreements = dask.delayed(partial(agree, wanted.id, headers))(surveys)
    shuffled = (_shuffled(frame, wanted.id, size) for frame in frames.values())
    return [dask.delayed(_pair)(agreements, *parts) for parts in zip(*shuffled, strict=True)]


def _header(table: Any, title: str, id_name: str) -> list[Any]:
    """The names of the columns. An id that is the index counts as one."""
    empty = Table.wrap(table._meta if is_dask(table) else table, title, id_name)
    if id_name not in empty and id_name in _index_names(empty.frame.to_native()):
        return [id_name, *empty.frame.columns]
    empty.take(np.zeros(0, int)).column(id_name)  # so that its absence is an error at once
    return empty.frame.columns


def _index_names(table: Any) -> list[Any]:
    return getattr(getattr(table, "index", None), "names", [])


def narrowed(table: Any, title: str, wanted: Wanted) -> Any:
    """A Dask frame of the wanted columns alone, so that no other is read or sent."""
    names = [name for name in _header(table, title, wanted.id) if name in wanted.names]
    if not is_dask(table):
        return _from_memory(table, title, wanted.id, names)
    frame = table[[name for name in names if name in table.columns]].optimize()
    return _mapped(frame, partial(_without_index, id_name=wanted.id))


def _from_memory(native: Any, title: str, id_name: str, names: list[str]) -> Any:
    import dask
    import dask.dataframe as dd

    table = Table.wrap(native, title, id_name)
    if table.frame.implementation.is_pandas():
        rows = _without_index(native, id_name)[names]
    else:
        columns = pa.table({name: table.column(name).stored for name in names})
        rows = columns.to_pandas(date_as_object=False)
    with dask.config.set({"dataframe.convert-string": False}):  # else any object becomes text
        return dd.from_pandas(rows, npartitions=1, sort=False)


def _without_index(rows: Any, id_name: str) -> Any:
    return (rows if id_name in rows else rows.reset_index(id_name)).reset_index(drop=True)


def _mapped(frame: Any, change: Any) -> Any:
    return frame.map_partitions(
        change, meta=change(frame._meta), enforce_metadata=False, clear_divisions=True
    )


def _shuffled(frame: Any, id_name: str, size: int) -> list[Any]:
    """By plain tasks, which keep no state on the workers and leave the types of columns alone."""
    keyed = _mapped(frame, partial(_with_key, id_name=id_name))
    moved = keyed.shuffle(KEY, npartitions=size, shuffle_method="tasks")
    # Optimising would rename the tasks that the surveys share, and so read each partition twice.
    return moved.to_delayed(optimize_graph=False)


def _with_key(rows: Any, id_name: str) -> Any:
    return rows.assign(**{KEY: _hashed(ids_in(rows, id_name))})


def _hashed(ids: pa.Array) -> UInt64[np.ndarray, " rows"]:
    """The same for equal ids, whatever their types. Dask's own hash depends on the type."""
    import pandas as pd

    if pa.types.is_date(ids.type) or pa.types.is_timestamp(ids.type):
        ids = ids.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
    if pa.types.is_integer(ids.type) or pa.types.is_floating(ids.type):
        # Huge integers that round alike only share a partition. Adding 0 drops the sign of -0.
        return pd.util.hash_array(ids.cast(pa.float64(), safe=False).to_numpy(False) + 0)
    if pa.types.is_decimal(ids.type) or pa.types.is_boolean(ids.type):
        return _hashed(pa.array(ids.to_numpy(False).astype(float)))
    labels = ids.to_numpy(False) if is_text(ids) else np.array([*map(str, ids)], object)
    return pd.util.hash_array(labels)


def _pair(agreements: list[Agreement], *parts: Any) -> tuple[Any, Any]:
    visits, *patients = (
        own.applied_to(_in_order(part, own.id_name))
        for own, part in zip(agreements, parts, strict=True)
    )
    return visits, patients[0] if patients else None


def _in_order(rows: Any, id_name: str) -> Any:
    """A partition that is lost and made again must have its patients in the same order."""
    order = pc.sort_indices(ids_in(rows, id_name)).to_numpy()
    return rows.drop(columns=KEY).take(order).reset_index(drop=True)
