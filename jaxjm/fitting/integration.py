"""Runs a kernel over whole records, each patient on their own rung of a ladder of rules."""

import sys
from collections.abc import Callable, Iterator
from copy import copy
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaxjm.design.records import Study
from jaxjm.errors import ModelError
from jaxjm.execution.threads import map_in_threads, split
from jaxjm.execution.tiles import Tiling, bound, run_tiled, tile_size, tiling_for
from jaxjm.kernels import Model
from jaxjm.kernels.ladders import MAX_AXES, Rung, block_width, check_for, ladder, whole_record_rules
from jaxjm.kernels.records import Records
from jaxjm.kernels.rules import padded

Result = TypeVar("Result")
Kernel = Callable[[Model, Records, Any], Any]
Rungs = Int[np.ndarray, " patients"]
Chosen = Bool[np.ndarray, " patients"]

MAX_CURVES = 2**17
CURVES_PER_BATCH = 2**19  # for all its patients: a fraction of a second's work
BRIEF = 2**13  # likewise: a millisecond or two
TILES_PER_CALL = 32
# Narrower tiles than scoring's are as fast here, and waste less on a rung with few patients.
NARROWING = 2


class Batch(NamedTuple):
    rung: int
    rows: Int[np.ndarray, " rows"]
    records: Records


class Integration:
    def __init__(self, model: Model, study: Study, first_rung: int = 0) -> None:
        self.model, self.study, self.ladder = model, study, ladder_for(model)
        self.tile = _tile_for(model)
        self._on_device: dict[Rung, Any] = {}
        # In order of follow-up, a tile skips the pieces of time that none of its patients reach.
        self.rows = np.argsort(study.ended, kind="stable")
        self._place(np.full(len(self.rows), first_rung))

    def __getstate__(self) -> dict[str, Any]:
        """Another process would read the rules in its own precision, so it makes them again."""
        return vars(self) | {"_on_device": {}}

    def on(self, rungs: Rungs) -> "Integration":
        """A copy, with the patients on those rungs."""
        moved = copy(self)
        moved._on_device = self._on_device
        moved._place(rungs)
        return moved

    def map(
        self, kernel: Kernel, model: Model, reduce: Callable[[np.ndarray, Any], Result]
    ) -> Iterator[Result]:
        """`reduce(rows, the kernel's results)` for each batch."""

        def run(batch: Batch) -> Result:
            return reduce(batch.rows, self._run(kernel, model, batch, self.ladder[batch.rung]))

        return self._each(run, self.batches)

    def compare(
        self,
        kernel: Kernel,
        model: Model,
        reduce: Callable[[np.ndarray, Any, Any], Result],
        rungs: Rungs,
        chosen: Chosen,
    ) -> Iterator[Result]:
        """`reduce(rows, results on those rungs, results one up)` for batches of the chosen."""

        def check(batch: Batch) -> Result:
            own, above = self.ladder[batch.rung : batch.rung + 2]
            found = (self._run(kernel, model, batch, x) for x in (own, check_for(own, above)))
            return reduce(batch.rows, *found)

        return self._each(check, self._batches(self.rows[chosen[self.rows]], rungs))

    def refine(
        self,
        kernel: Kernel,
        model: Model,
        differ: Callable[[Any, Any], Bool[np.ndarray, " rows"]],
    ) -> None:
        """Moves each patient up for as long as `differ(results, results one rung up)`."""

        def too_coarse(rungs: Rungs, chosen: Chosen) -> Chosen:
            found = np.zeros_like(chosen)
            for rows in self.compare(kernel, model, lambda r, *x: r[differ(*x)], rungs, chosen):
                found[rows] = True
            return found

        self._place(packed(climbed(self.rungs, len(self.ladder) - 1, too_coarse), model))

    def tiling(self, rows: Int[np.ndarray, " rows"]) -> Tiling:
        """For patients of one width."""
        return tiling_for(self.tile, TILES_PER_CALL, int(self.study.widths[rows[0]]))

    def rules(self, rung: Rung) -> Any:
        if rung not in self._on_device:
            rules = whole_record_rules(self.model, rung)
            self._on_device[rung] = jax.device_put(padded(rules))
        return self._on_device[rung]

    def _place(self, rungs: Rungs) -> None:
        self.rungs = rungs
        self.batches = self._batches(self.rows, rungs)

    def _batches(self, rows: Int[np.ndarray, " rows"], by_patient: np.ndarray) -> list[Batch]:
        rungs, widths = by_patient[rows], self.study.widths[rows]
        return [
            Batch(k, part, self.study.take(part))
            for k, rung in enumerate(self.ladder)
            for width in np.unique(widths[rungs == k])
            for part in split(rows[(rungs == k) & (widths == width)], self._most(rung))
        ]

    def _most(self, rung: Rung) -> float:
        return max(16 * self.tile, CURVES_PER_BATCH / rung.n_curves)

    def _each(self, work: Callable[[Batch], Result], batches: list[Batch]) -> Iterator[Result]:
        n_curves = sum(len(b.rows) * self.ladder[b.rung].n_curves for b in batches)
        return map_in_threads(work, batches, is_brief=n_curves < BRIEF)

    def _run(self, kernel: Kernel, model: Model, batch: Batch, rung: Rung) -> Any:
        shared = (model, self.rules(rung))
        return run_tiled(bound(_with_rules, kernel), shared, batch.records, self.tiling(batch.rows))


def ladder_for(model: Model) -> list[Rung]:
    rungs = ladder(model, MAX_CURVES)
    if len(rungs) < 2 or (model.n_axes > MAX_AXES and not model.is_conjugate):
        raise ModelError(
            f"The integral over the random effects has {model.n_axes} dimensions, which is too "
            "many for whole records. Use fewer random terms."
        )
    return rungs


def is_schedule_truncated(model: Model) -> bool:
    """Return whether `MAX_CURVES` excludes the finest rules, as it does in many dimensions."""
    return len(ladder_for(model)) < len(ladder(model, sys.maxsize))


def climbed(rungs: Rungs, top: int, too_coarse: Callable[[Rungs, Chosen], Chosen]) -> Rungs:
    """Moves up whoever is `too_coarse(rungs, those not yet checked there)`, until nobody is."""
    moved = rungs < top
    while moved.any():
        moved = too_coarse(rungs, moved & (rungs < top)) & (rungs < top)
        rungs = rungs + moved
    return rungs


def packed(rungs: Rungs, model: Model) -> Rungs:
    """The rungs, but one whose patients fit in a finer rung's last tile joins it, for free."""
    counts, tile = np.bincount(rungs).tolist(), _tile_for(model)
    targets, host, spare = np.arange(len(counts), dtype=rungs.dtype), 0, 0
    for rung in np.flatnonzero(counts)[::-1].tolist():
        if counts[rung] > spare:
            host, spare = rung, 0
        targets[rung], spare = host, (spare - counts[rung]) % tile
    return targets[rungs]


def _tile_for(model: Model) -> int:
    return tile_size(NARROWING * block_width(model))


def _with_rules(kernel: Kernel, shared: tuple[Model, Any], records: Records) -> Any:
    return kernel(shared[0], records, shared[1])
