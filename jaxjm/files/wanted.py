"""The columns to read, and where a file's header has them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxjm.errors import DataError, listing
from jaxjm.tables.columns import folded


@dataclass(frozen=True)
class Wanted:
    """The columns to read where present. `labels` has the known values of those that are text.

    Among `numbers`, `codes` have levels that are yet to be learnt, and `dates` may hold dates.
    `categorical_names` are the columns for which a fit accepts labels in place of numeric codes.
    """

    id: str
    labels: Mapping[str, Collection[Any]]
    numbers: Collection[str]
    codes: Collection[str] = ()
    dates: Collection[str] = ()
    categorical_names: Collection[str] = ()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.id, *self.labels, *self.numbers]))

    def find(self, path: Path, header: list[str]) -> dict[str, int]:
        """Each column's position. An exact name wins over another letter case or spacing."""
        found, names = {}, self.names
        others = [(k, folded(cell)) for k, cell in enumerate(header) if cell.strip() not in names]
        for name in names:
            exact = [k for k, cell in enumerate(header) if name in (cell, cell.strip())]
            matches = exact or [k for k, cell in others if cell == folded(name)]
            if len(matches) > 1:
                raise DataError(
                    f"{str(path)!r} has {len(matches)} columns that could be {name!r}: "
                    f"{listing(header[k] for k in matches)}. Rename all but one."
                )
            if matches:
                found[name] = matches[0]
        return dict(sorted(found.items(), key=lambda item: item[1]))
