"""A study in parts, as a fit sees it: a few numbers about each patient, and sums for the rest."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Bool, Int

from jaxjm.design.layout import Design
from jaxjm.design.records import Study
from jaxjm.execution.parts import Parts, Whole
from jaxjm.tables.columns import Table


class Studies:
    """Patients are numbered through the parts in turn. `starts` has each part's first."""

    def __init__(self, design: Design, parts: Parts[Study]) -> None:
        self.design, self.parts = design, parts
        columns = parts.map(attrgetter("weights", "ended", "cohort.entries"))
        self.weights, self.ended, self.entries = map(np.concatenate, zip(*columns, strict=True))
        self.starts = np.cumsum([0, *(len(weights) for weights, *_ in columns[:-1])])

    @staticmethod
    def of(study: "Study | Studies") -> "Studies":
        return study if isinstance(study, Studies) else Studies(study.design, Whole(study))

    @property
    def size(self) -> int:
        return len(self.weights)

    def total(self, work: Callable[[Study], Any]) -> Any:
        """The sum of the parts' numbers, or arrays of one shape."""
        return np.sum(self.parts.map(work), axis=0)

    def split(self, by_patient: np.ndarray) -> list[np.ndarray]:
        return np.split(by_patient, self.starts[1:])

    def ids(self, rows: Int[np.ndarray, " rows"]) -> pa.Array:
        chosen = np.zeros(self.size, bool)
        chosen[rows] = True
        found = pa.concat_arrays(self.parts.map(_ids, self.split(chosen)))
        return found.take(np.searchsorted(np.flatnonzero(chosen), rows))

    def refuse(self, faulty: Bool[np.ndarray, " patients"], fault: str, remedy: str) -> None:
        """Raises an error that names some of the patients, if any is faulty."""
        if faulty.any():
            name, ids = self.design.specification.id, self.ids(np.flatnonzero(faulty))
            Table.wrap(pa.table({name: ids}), "patients", name).refuse(
                faulty[faulty], fault, remedy
            )


def _ids(study: Study, chosen: Bool[np.ndarray, " patients"]) -> pa.Array:
    return study.cohort.ids.take(np.flatnonzero(chosen))
