"""Which patients need a finer rule, decided from sums that add up over batches and partitions.

A patient's change is what the next rung would do to the log-likelihood and the estimates, in
tolerances. Changes are graded by size: a grade's square is at most half that of the one before.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

N_GRADES = 64  # the last is too small to matter in any cohort
CAUTION, HUGE = 2, 1e12


class Graded(NamedTuple):
    """Each row of `sums` has one grade's total change, and last its total squared size."""

    grades: Int[np.ndarray, " patients"]
    sums: Float[np.ndarray, "grades _"]

    @staticmethod
    def of(changes: Float[np.ndarray, "changes patients"], slack: float) -> "Graded":
        """The log-likelihood's comes first. Grade 0 is past `slack`."""
        changes = np.nan_to_num(changes, nan=HUGE).clip(-HUGE, HUGE)
        squares = np.einsum("ij,ij->j", changes, changes)
        limits = slack**2 / 2.0 ** np.arange(N_GRADES - 1)
        grades = np.searchsorted(-limits, -squares, "right").astype(np.int8)
        sums = [np.bincount(grades, row, N_GRADES) for row in (*changes, squares)]
        return Graded(grades, np.column_stack(sums))


class Tally:
    """The changes of the patients who are still on the rung at which they were last checked."""

    def __init__(self, n_patients: int, n_changes: int, slack: float) -> None:
        self.grades, self.slack = np.zeros(n_patients, np.int8), slack
        self.sums = np.zeros((N_GRADES, n_changes + 1))

    def add(self, rows: Int[np.ndarray, " rows"], graded: Graded) -> None:
        self.grades[rows] = graded.grades
        self.sums += graded.sums

    def remove_largest(self) -> Bool[np.ndarray, " patients"]:
        """The patients with the largest changes: enough that those of the rest add up to `slack`.

        Most errors cancel between patients. The root sum of squares keeps luck from deciding that.
        """
        for first in range(1, N_GRADES):
            *total, squares = self.sums[first:].sum(0)
            if np.dot(total, total) + CAUTION**2 * squares <= self.slack**2:
                break
        self.sums[:first] = 0
        return self.grades < first
