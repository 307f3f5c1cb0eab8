"""Scores a sample of patients by one rule, and times it."""

import math
import time
from dataclasses import dataclass

import numpy as np

from jaxjm import kernels
from jaxjm.errors import ArgumentError
from jaxjm.execution.ledgers import Rows
from jaxjm.execution.tiles import tile_size
from jaxjm.kernels.ladders import block_width
from jaxjm.scoring.batches import Batches, times_of
from jaxjm.scoring.cohort import Scores, score_batches
from jaxjm.scoring.plans import Plan
from jaxjm.scoring.question import Question

FIRST_BLOCK, GROWTH = 8, 4
STEADY_SECONDS, MOST_CELLS = 0.5, 2**22  # a run that long shows a large cohort's rate
FILLING_SECONDS, FILLING_TILES = 4, 32
N_TIMINGS = 3


@dataclass(frozen=True)
class Trial:
    question: Question
    rows: Rows
    model: kernels.Model
    plan: Plan

    def scores(self, seconds: float = math.inf) -> Scores:
        """In growing blocks, so that a rule that would take longer is given up early."""
        parts, start = [], 0
        while start < len(self.rows):
            block = self.rows[start : GROWTH * start + FIRST_BLOCK]
            found, taken = self._timed(block)
            parts.append(found)
            start += len(block)
            # The second timing has no compilation in it, and a brief one is mostly overhead.
            share = min(1, max(len(block), self._tile) / len(self.rows))
            least = max(seconds * share, min(STEADY_SECONDS, seconds))
            if taken > least and self._timed(block)[1] > least:
                raise ArgumentError(f"It would take over {seconds:g} s. Raise seconds.")
        return Scores(*map(np.concatenate, zip(*parts, strict=True)))

    def rate(self) -> float:
        """Patients a second, over enough copies of the sample to hide the cost of a call."""
        most = MOST_CELLS // math.prod(self.question.shape[1:])
        taken = self._timed(rows := self.rows)[1]
        # A few patients leave most of each tile empty, which would make a dear rule look dearer.
        filled = min(FILLING_TILES * self._tile, most)
        for seconds, limit in ((FILLING_SECONDS, filled), (STEADY_SECONDS, most)):
            while taken < seconds / 2 and 2 * len(rows) <= limit:
                rows = np.tile(rows, min(math.ceil(seconds / taken), limit // len(rows)))
                taken = self._timed(rows)[1]
        n_more = (N_TIMINGS - 1) * (taken < GROWTH * STEADY_SECONDS)
        return len(rows) / min([taken, *(self._timed(rows)[1] for _ in range(n_more))])

    @property
    def _tile(self) -> int:
        """Fewer patients can take as long as this many."""
        return tile_size(block_width(self.model))

    def _timed(self, rows: Rows) -> tuple[Scores, float]:
        started = time.perf_counter()
        batches = Batches.repeating(self.question.histories, self.plan, rows)
        times = times_of(self.question.times, rows)
        scores = score_batches(self.model, batches, times, self.plan, False)[0]
        return scores, time.perf_counter() - started
