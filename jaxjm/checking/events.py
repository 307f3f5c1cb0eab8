"""Each patient's events against their hazard, given the record so far at every moment.

Its integral is the Cox-Snell residual, and the events less that are the martingale residual.
Neither rests on an estimate of the random effects that has seen the outcome.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxjm.checking.tests import Test, cuts_for
from jaxjm.design.ragged import distinct_times
from jaxjm.design.records import Study
from jaxjm.kernels import Model
from jaxjm.scoring.batches import Batches
from jaxjm.scoring.cohort import score_batches
from jaxjm.scoring.plans import Plan
from jaxjm.tables.results import Flag

# Between visits, one event's hazard needs one risk. Causes' shares drift, and a wait for a
# recurrence is news, so those take this many.
N_STEPS = 8


class Exposure(NamedTuple):
    """Each event's cumulative hazard over each patient's follow-up, and over each stretch."""

    cox_snell: Float[np.ndarray, "patients events"]
    ends: Float[np.ndarray, " stretches"]
    hazards: Float[np.ndarray, "stretches events"]
    periods: Float[np.ndarray, " cuts"]
    flags: Int[np.ndarray, " patients"]

    @staticmethod
    def of(model: Model, study: Study, plan: Plan, progress: bool | None) -> "Exposure":
        periods = cuts_for(study.ended[study.events.any(1)])
        n_steps = 1 if len(model.hazards) == 1 else N_STEPS
        who, times = _stretches(study, periods, n_steps)
        batches = Batches.repeating(study.histories, plan, who)
        scores = score_batches(model, batches, times, plan, progress)[0]
        risks = scores.risk[..., 0].clip(0)
        total = risks.sum(1, keepdims=True)
        study.cohort.patients.take(who).refuse(
            np.isnan(total[:, 0]), "The hazard overflows", "Look for a wild value or covariate."
        )
        hazards = -np.log1p(-total.clip(max=1 - 1e-15)) * risks / np.where(total > 0, total, 1)
        totals = np.column_stack([np.bincount(who, x, study.cohort.size) for x in hazards.T])
        missed_tolerance = ~scores.settled & ~(scores.error <= plan.tolerance).all((1, 2))
        flags = Flag.TOLERANCE_NOT_MET.where(
            np.bincount(who, missed_tolerance, study.cohort.size) > 0
        )
        return Exposure(totals, times[1], hazards, periods, flags)

    def tests(
        self, k: int, name: str, study: Study, groupings: Mapping[str, np.ndarray]
    ) -> Iterator[Test]:
        """Of events observed against expected: in all, in periods, and in groups of patients."""
        happened, expected = study.events[:, k], self.cox_snell[:, k]
        totals = (x.sum(keepdims=True) for x in (happened, expected))
        yield Test.of_counts("martingale", name, *totals, rescaled=False)
        yield _cox_snell_test(name, happened, expected)
        n = len(self.periods) + 1
        yield Test.of_counts(
            "martingale_by_time",
            name,
            np.bincount(np.searchsorted(self.periods, study.ended), happened, n),
            np.bincount(np.searchsorted(self.periods, self.ends), self.hazards[:, k], n),
            rescaled=True,
        )
        for title, groups in groupings.items():
            sums = (np.bincount(groups, x) for x in (happened, expected))
            yield Test.of_counts(f"martingale_by({title})", name, *sums, rescaled=True)


def _stretches(
    study: Study, periods: np.ndarray, n_steps: int
) -> tuple[np.ndarray, Float[np.ndarray, "2 stretches"]]:
    """From entry to the end of follow-up, cut wherever the record gains something."""
    entries, everyone = study.cohort.entries, np.arange(study.cohort.size)
    who, times = distinct_times(
        (everyone, entries),
        (everyone, study.ended),
        (np.repeat(everyone, len(periods)), np.tile(periods, len(everyone))),
        *((own.owners, own.times) for own in study.histories.lists),
    )
    starts = np.flatnonzero((times >= entries[who]) & (times < study.ended[who]))
    edges = np.linspace(times[starts], times[starts + 1], n_steps + 1, axis=1)
    return np.repeat(who[starts], n_steps), np.stack([edges[:, :-1].ravel(), edges[:, 1:].ravel()])


def _cox_snell_test(name: str, happened: Bool[np.ndarray, " patients"], own: np.ndarray) -> Test:
    """Under the model, events come at the rate 1 along the residual."""
    cuts = cuts_for(own[happened])
    passed = [np.minimum(own, end).sum() for end in (0, *cuts, np.inf)]
    observed = np.bincount(np.searchsorted(cuts, own), happened, len(cuts) + 1)
    return Test.of_counts("cox_snell", name, observed, np.diff(passed), rescaled=False)
