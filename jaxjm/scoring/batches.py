"""Records in batches of one width, worked on one per processor core at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Float, Int

from jaxjm.design.ragged import NARROWEST, Histories, by_width
from jaxjm.execution.devices import chosen_devices, on_cpu
from jaxjm.execution.progress import progress_bar
from jaxjm.execution.threads import map_in_threads, split
from jaxjm.execution.tiles import USUAL_ROWS
from jaxjm.kernels.records import Patients
from jaxjm.scoring.plans import Plan

BATCH = 2**17  # patients, under the cheapest rule with a few horizons and visits
GPU_BATCH_FACTOR = 4

Rows = Int[np.ndarray, " rows"]
Times = Float[np.ndarray, "times #rows"]


@dataclass(frozen=True)
class Batches:
    """`take(rows)` gives the records of rows from one group. Each group has a padded width.

    `size` counts the rows, some of which may be in no group.
    """

    take: Callable[[Rows], Patients]
    groups: dict[int, Rows]
    size: int

    @staticmethod
    def of(histories: Histories, plan: Plan, chosen: Rows) -> "Batches":
        """A row for each patient, of which only the chosen are worked on."""
        narrowest = _narrowest(plan)
        groups = by_width(chosen, histories.lengths[chosen], narrowest)
        return Batches(lambda rows: histories.take(rows, narrowest), groups, len(histories.lengths))

    @staticmethod
    def repeating(
        histories: Histories, plan: Plan, who: Rows, chosen: Rows | None = None
    ) -> "Batches":
        """A row for each entry of `who`."""
        narrowest, chosen = _narrowest(plan), np.arange(len(who)) if chosen is None else chosen
        groups = by_width(chosen, histories.lengths[who[chosen]], narrowest)
        return Batches(lambda rows: histories.take(who[rows], narrowest), groups, len(who))

    def each(
        self,
        work: Callable[[Rows, Patients], None],
        cost: float,
        caption: str,
        progress: bool | None,
    ) -> None:
        """`cost` is of one row, in the units of a group's width."""
        most = 8 * BATCH * len(chosen_devices()) * (1 if on_cpu() else GPU_BATCH_FACTOR)
        parts = (split(rows, most / max(8, width, cost)) for width, rows in self.groups.items())
        batches = [rows for part in parts for rows in part]

        def run(rows: Rows) -> int:
            work(rows, in_float64(self.take(rows)))
            return len(rows)

        with progress_bar(sum(map(len, batches)), progress) as report:
            for n_done in accumulate(map_in_threads(run, batches), initial=0):
                report(caption, n_done)


def _narrowest(plan: Plan) -> int:
    """Other models skip empty rows cheaply, and take longer to compile for each width."""
    return NARROWEST if plan.is_conjugate else USUAL_ROWS


def times_of(times: Times, rows: Rows) -> Times:
    return times if times.shape[1] == 1 else times[:, rows]


def patients_of(patients: Patients, rows: Rows) -> Patients:
    return jax.tree.map(lambda x: x[rows], patients)


def in_order(times: Times) -> tuple[Times, Int[np.ndarray, " horizons"]]:
    """With the times after the landmark increasing; and where each of those went."""
    order = np.argsort(np.asarray(times[1:].sum(1)), kind="stable")
    return times[np.append(0, order + 1)], np.argsort(order)


def arranged(
    values: Float[np.ndarray, "events*horizons rows"], places: Int[np.ndarray, " horizons"]
) -> Float[np.ndarray, "rows events horizons"]:
    """With the horizons back in the order that they were given in."""
    by_event = values.reshape(len(values) // len(places), len(places), values.shape[1])
    return by_event[:, places].transpose(2, 0, 1)


def in_float64(tree: Any) -> Any:
    def cast(leaf: ArrayLike) -> np.ndarray:
        array = np.asarray(leaf)
        return array if array.dtype == bool else array.astype(np.float64, copy=False)

    return jax.tree.map(cast, tree)
