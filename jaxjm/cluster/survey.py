"""What no partition can settle alone: types, categories, the order in dates, and bad ids."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from jaxjm.files.wanted import Wanted
from jaxjm.tables.arrow import is_text
from jaxjm.tables.columns import Table
from jaxjm.tables.dates import DateOrder
from jaxjm.tables.joining import find_patients, ids_of, missing_rows, refuse_missing_ids

FIRST_ROWS = 100  # enough for a message to show a few ids


@dataclass(frozen=True)
class Survey:
    """Of one partition. `head` has its first rows, and `missing` the first that have no id."""

    size: int
    head: Any
    n_missing: int
    missing: Int[np.ndarray, " rows"]
    orders: dict[str, DateOrder]

    @staticmethod
    def of(title: str, wanted: Wanted, rows: Any) -> "Survey":
        table = Table.wrap(rows, title, wanted.id)
        missing = missing_rows(ids_of(table))
        orders = {name: DateOrder(name) for name in wanted.dates if name in table}
        for name, order in orders.items():
            if is_text(values := table.column(name).values):
                order.observe(values)
        head = rows.take(np.arange(min(len(rows), FIRST_ROWS)))
        return Survey(len(rows), head, len(missing), missing[:FIRST_ROWS], orders)


@dataclass(frozen=True)
class Agreement:
    """How every partition of one table is read."""

    id_name: str
    header: list[Any]
    types: dict[str, Any]
    orders: dict[str, DateOrder]

    def applied_to(self, rows: Any) -> Any:
        import pandas as pd

        columns = {name: _as_type(rows[name], kind) for name, kind in self.types.items()}
        for name, order in self.orders.items():
            if is_text(values := Table.wrap(rows, "", self.id_name).column(name).values):
                columns[name] = order.year_first(values).to_pandas()
        unread = pd.arrays.ArrowExtensionArray(pa.nulls(len(rows)))  # which takes no memory
        return pd.DataFrame({name: columns.get(name, unread) for name in self.header}, copy=False)


def ids_in(rows: Any, id_name: str) -> pa.Array:
    return ids_of(Table.wrap(rows, "", id_name))


def agree(
    id_name: str, headers: dict[str, list[Any]], surveys: dict[str, list[Survey]]
) -> list[Agreement]:
    """For the visits, and then for any patients table."""
    import pandas as pd

    heads, agreements = [], []
    for title, parts in surveys.items():
        _refuse_missing_ids(title, id_name, parts)
        filled = [part.head for part in parts if part.size] or [parts[0].head]
        types = {name: _common_type([rows[name] for rows in filled]) for name in filled[0]}
        orders = {
            name: DateOrder.pooled([part.orders[name] for part in parts])
            for name in parts[0].orders
        }
        agreements.append(Agreement(id_name, headers[title], types, orders))
        heads.append(Table.wrap(pd.concat(rows[[id_name]] for rows in filled), title, id_name))
    _refuse_unlike_ids(heads)
    return agreements


def _refuse_missing_ids(title: str, id_name: str, parts: list[Survey]) -> None:
    starts = np.cumsum([0, *(part.size for part in parts)])
    rows = np.concatenate([x.missing + start for x, start in zip(parts, starts, strict=False)])
    refuse_missing_ids(title, id_name, sum(part.n_missing for part in parts), rows)


def _refuse_unlike_ids(heads: list[Table]) -> None:
    """Text and numbers hash apart, so a partition would only see ids that it does not know."""
    kinds = {is_text(head.column(head.id_name).values) for head in heads if len(head)}
    if len(kinds) > 1:
        find_patients(*heads)


def _common_type(columns: list[Any]) -> Any:
    import pandas as pd

    if any(column.dtype != "category" for column in columns):
        return pd.concat(columns).dtype
    declared = [column.cat.categories for column in columns]
    categories = declared[0].append(declared[1:]).unique()
    # Categories that each partition found for itself are sorted, as the whole table's would be.
    is_sorted = all(own.is_monotonic_increasing for own in declared)
    return pd.CategoricalDtype(categories.sort_values() if is_sorted else categories)


def _as_type(column: Any, kind: Any) -> Any:
    if kind != "category":
        return column.astype(kind)
    return column.astype("category").cat.set_categories(kind.categories)  # `astype` keeps the order
