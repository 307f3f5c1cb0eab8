"""When visits happen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from jaxjm.errors import ArgumentError, checked_times, require_number

MAX_VISITS, MAX_VISITS_EACH = 10**8, 10**5
MAX_IRREGULARITY = 3
ROUNDING = 1e-12

Planned = tuple[Int[np.ndarray, " visits"], Float[np.ndarray, " visits"]]


@dataclass(frozen=True)
class Schedule:
    """Visits at given `times`, or after gaps that are gamma distributed."""

    times: Sequence[float] | None
    gap: float | None
    irregularity: float
    entry_visit: bool

    def check(self, process: str | None) -> None:
        """`process` names the recurrent event that the visits are, if they are one."""
        if process is not None:
            if self.times is not None or self.gap is not None or self.irregularity:
                raise ArgumentError(
                    f"The visits come from the model's recurrent event {process!r}. Leave out "
                    "visit_gap, irregularity and visit_times."
                )
            return
        if (self.times is None) == (self.gap is None):
            raise ArgumentError(
                "Give either visit_gap (the mean time between visits) or visit_times, and not both."
            )
        require_number("irregularity", self.irregularity, MAX_IRREGULARITY)
        if self.times is None:
            require_number("visit_gap", self.gap, positive=True)
        elif self.irregularity or not self.entry_visit:
            raise ArgumentError("irregularity and entry_visit go with visit_gap, not visit_times.")

    def visits(
        self,
        rng: np.random.Generator,
        entries: np.ndarray,
        ended: np.ndarray,
        drawn: Planned | None,
    ) -> Planned:
        """Whose each visit is, and its time, up to the end of follow-up. Both are in order.

        `drawn` are those after entry, where the model itself gives them.
        """
        if drawn is None:
            who, times = self._after_entry(rng, ended - entries)
            return who, np.minimum(entries[who] + times, ended[who])
        first = np.arange(len(entries) * self.entry_visit)
        starts = np.searchsorted(drawn[0], first)
        return np.insert(drawn[0], starts, first), np.insert(drawn[1], starts, entries[first])

    def _after_entry(
        self, rng: np.random.Generator, ended: Float[np.ndarray, " patients"]
    ) -> Planned:
        if self.gap is None:
            return _common(np.sort(checked_times("visit_times", self.times)), ended)
        check_size(ended / self.gap)
        if self.irregularity < ROUNDING:
            steps = np.arange(not self.entry_visit, ended.max(initial=0) // self.gap + 2)
            return _common(steps * float(self.gap), ended * (1 + ROUNDING))  # 3 * 0.1 is past 0.3
        who: np.ndarray = np.arange(len(ended))
        times, rounds = np.zeros_like(ended), []
        while len(who):
            rounds.append((who, times))
            times = times + self.gap * rng.gamma(
                self.irregularity**-2, self.irregularity**2, len(who)
            )
            going = times <= ended[who]
            who, times = who[going], times[going]
        who, times = (np.concatenate(x) for x in zip(*rounds, strict=True))
        kept = np.arange(0 if self.entry_visit else len(ended), len(who))
        order = kept[np.argsort(who[kept], kind="stable")]
        return who[order], times[order]


def _common(times: Float[np.ndarray, " times"], ended: np.ndarray) -> Planned:
    counts = np.searchsorted(times, ended, side="right")
    check_size(counts)
    who = np.repeat(np.arange(len(ended)), counts)
    return who, times[np.arange(len(who)) - (np.cumsum(counts) - counts)[who]]


def check_size(counts: np.ndarray, remedy: str = "Space them wider.") -> None:
    if counts.sum() > MAX_VISITS or counts.max(initial=0) > MAX_VISITS_EACH:
        raise ArgumentError(
            f"About {counts.sum():,.0f} visits, and up to {counts.max():,.0f} each, are past the "
            f"limit of {MAX_VISITS:,}, or of {MAX_VISITS_EACH:,} each. {remedy}"
        )
