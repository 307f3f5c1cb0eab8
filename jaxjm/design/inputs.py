"""The tables that a call is given, with any path read whole."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from jaxjm.design.layout import Design
from jaxjm.design.wanted import wanted, wanted_by
from jaxjm.errors import ArgumentError
from jaxjm.files.cells import changed
from jaxjm.files.reading import header_of, open_readers, read_typed, read_whole
from jaxjm.files.sources import as_files
from jaxjm.files.wanted import Wanted
from jaxjm.specification.joint import Specification
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.columns import Table, folded
from jaxjm.tables.ids import format_ids, is_fractional
from jaxjm.tables.joining import find_patients


def as_tables(name: str, given: Any) -> tuple[Any, Any]:
    """From an argument that is `(visits, patients)`, or the visits alone."""
    tables = tuple(given) if isinstance(given, tuple | list) else (given, None)
    if len(tables) != 2:
        raise ArgumentError(f"{name} must be (visits, patients), or the visits table alone.")
    return tables[0], tables[1]


def tables_for(
    model: Specification | Design, visits: Any, patients: Any, *others: object, arrow: bool = False
) -> list[Any]:
    """The two tables, with any that is a path read whole: into pandas, unless `arrow`."""
    read = read_whole if isinstance(model, Design) else read_typed
    return _read([visits, patients], lambda: wanted_by(model, *others), read, arrow)


def simulated_from(
    design: Design, patients: Any, changes: Any, *others: object, arrow: bool = False
) -> list[Any]:
    """Likewise for a simulation. The patients' other columns are kept too, as text from CSV."""

    def columns() -> Wanted:
        needed = wanted(design.specification, design.covariate_sources, *others)
        header = header_of(files, needed) if (files := as_files(patients)) else []
        rest = [name for name in header if folded(name) not in map(folded, needed.names)]
        return replace(needed, labels={**needed.labels, **dict.fromkeys(rest, ("NA",))})

    return _read([patients, changes], columns, read_typed, arrow)


def risks_for(cohort: Cohort, risks: Any) -> Any:
    """Another model's risks. Those from files name the patients whose ids are spelt the same."""
    if (files := as_files(risks)) is None:
        return risks
    name, events = cohort.model.id, {"event": list(cohort.model.events)}
    columns = Wanted(name, events, ["landmark", "horizon", "risk"])
    numeric_ids = is_fractional(cohort.ids.type)
    (table,) = read_whole(open_readers([files], columns, text_ids=True, numeric_ids=numeric_ids))
    spelt = Table.wrap(pa.table({name: format_ids(cohort.ids, name)}), "patients", name)
    who = find_patients(Table.wrap(table, "risks", name), spelt)
    return changed(table, [name], lambda _: cohort.ids.take(who))


def _read(tables: list[Any], columns: Callable[[], Wanted], read: Callable, arrow: bool) -> list:
    sources = {k: files for k, x in enumerate(tables) if (files := as_files(x)) is not None}
    if sources:
        readers = open_readers([*sources.values()], columns())
        for k, table in zip(sources, read(readers), strict=True):
            tables[k] = table if arrow else as_pandas(table)
    return tables


def as_pandas(table: pa.Table) -> Any:
    import pandas as pd  # slow to import, and the kernels do not need it

    unread = {pa.null(): pd.ArrowDtype(pa.null())}  # which then takes no memory
    return table.to_pandas(split_blocks=True, date_as_object=False, types_mapper=unread.get)
