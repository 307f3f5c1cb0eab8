"""Runs the sampling kernels: outcomes, recurrences and measurements."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxjm.design.ragged import Histories, width_class
from jaxjm.execution.threads import map_in_threads, split
from jaxjm.execution.tiles import Tiling, bound, run_tiled, tile_size
from jaxjm.kernels import Model, SerialProcess, sampling
from jaxjm.simulation.schedule import Planned, check_size
from jaxjm.tables.cohort import Cohort

BATCH = 2**17
MAX_ROUNDS = 2000  # of drawing again for those who did not reach their entry
ByPatient = Float[np.ndarray, " patients"]


@dataclass(frozen=True)
class Draws:
    model: Model
    cohort: Cohort
    histories: Histories
    rng: np.random.Generator

    def outcomes(self, end: ByPatient) -> tuple[Float[np.ndarray, "patients effects"], np.ndarray]:
        """Random effects, and when each event would come, given that none came by entry."""
        n, entries = self.cohort.size, self.cohort.entries
        b, times = np.empty((n, self.model.n_effects)), np.empty((n, len(self.model.events)))
        who = np.arange(n)
        for _ in range(MAX_ROUNDS):
            drawn = self._run(sampling.sample_patients, who, end[who])
            b[who], times[who] = drawn[0].T, drawn[1].T
            if not len(who := who[times[who].min(1) <= entries[who]]):
                break
        self.cohort.patients.refuse(
            np.isnan(times.min(1)),
            "The hazard is not finite",
            "Check the formulas' functions of time.",
        )
        self.cohort.patients.refuse(
            times.min(1) <= entries,
            f"The model leaves almost no chance of reaching entry {self.cohort.model.entry!r}",
            "Check those entry times, and the hazard.",
        )
        return b, times

    def recurrence_counts(self, k: int, b: np.ndarray, ended: ByPatient) -> tuple[np.ndarray, ...]:
        """Of recurrent event k; and its cumulative intensity at entry and at the end."""
        everyone, ends = np.arange(len(ended)), np.column_stack([self.cohort.entries, ended])
        before, after = self._run(bound(sampling.expected_recurrences, k), everyone, b, ends)
        check_size(np.nan_to_num(after - before, nan=np.inf), "Lower the recurrent intensity.")
        return self.rng.poisson(np.maximum(after - before, 0)), before, after

    def recurrences(self, k: int, b: np.ndarray, ended: ByPatient) -> Planned:
        """Whose each occurrence of recurrent event k is, and its time. Both are in order."""
        counts, before, after = self.recurrence_counts(k, b, ended)
        who, entries = np.repeat(np.arange(len(ended)), counts), self.cohort.entries
        if not len(who):
            return who, np.empty(0)
        levels = self.rng.uniform(before[who], after[who])
        times = self._run(bound(sampling.time_of_recurrence, k), who, b[who], levels, ended[who])
        times = np.clip(times, np.nextafter(entries[who], np.inf), ended[who])
        return who, times[np.lexsort((times, who))]

    def measurements(
        self, b: np.ndarray, visits: Planned, extra: Float[np.ndarray, "visits markers"]
    ) -> Float[np.ndarray, "markers visits"]:
        who, times = visits
        if not len(who):
            return extra.T
        values = self._run(sampling.sample_markers, who, b[who], times, extra)
        for row, marker in zip(values, self.model.markers, strict=True):
            if (serial := getattr(marker, "serial", None)) is not None:
                row += _serial_path(serial, who, times, self.rng.standard_normal(len(who)))
        return values

    def _run(
        self, sample: Callable[..., Any], who: Int[np.ndarray, " rows"], *arrays: np.ndarray
    ) -> Any:
        """`sample(model, keys, patients, *arrays)`. Rows are the last axis of the result."""
        seed = self.rng.integers(2**32, size=2, dtype=np.uint32)
        width = int(width_class(self.histories.lengths.max()))
        tiling = Tiling(tile_size(width // 2), 64, 0)

        def run(rows: np.ndarray) -> Any:
            patients = self.histories.with_visits(who[rows], width, ())
            batch = (rows, (patients, *(x[rows] for x in arrays)))
            return run_tiled(bound(_keyed, sample), (self.model, seed), batch, tiling)

        parts = list(map_in_threads(run, split(np.arange(len(who)), 8 * BATCH / width)))
        return jax.tree.map(lambda *pieces: np.concatenate(pieces, -1), *parts)


def _serial_path(
    serial: SerialProcess, who: np.ndarray, times: np.ndarray, noise: np.ndarray
) -> Any:
    """Each value is a share of the one before, plus noise: a bidiagonal system."""
    from scipy.linalg import solve_banded  # slow to import

    is_first = np.diff(who, prepend=-1) != 0
    left, added = serial.step(np.where(is_first, np.inf, np.diff(times, prepend=0)))
    bands = np.stack([np.ones_like(left), -np.roll(left, -1)])
    return solve_banded((1, 0), bands, np.sqrt(added) * noise)


def _keyed(
    sample: Callable[..., Any], shared: tuple[Model, Array], batch: tuple[Int[Array, " rows"], Any]
) -> Any:
    (model, seed), (rows, arrays) = shared, batch
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return sample(model, jax.vmap(lambda row: jax.random.fold_in(key, row))(rows), *arrays)
