"""Posterior predictive checks: each patient beside a replicate with the same covariates and visits.

Both records stop when the first of them does. Under the model the two are then exchangeable, so no
model of censoring is needed.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxjm.design.measurements import limits, measured
from jaxjm.design.records import Study
from jaxjm.design.start_times import validate_event_times
from jaxjm.execution.progress import progress_bar
from jaxjm.kernels import Model
from jaxjm.simulation.draws import Draws
from jaxjm.simulation.visits import at_limits
from jaxjm.specification.markers import CensoredGaussian

PERIODS = ("early", "middle", "late")
Statistics = Iterator[tuple[tuple[str, str], float]]


class Record(NamedTuple):
    """A cohort, up to the times that it shares with its replicate. NaN is not measured."""

    values: Float[np.ndarray, "markers visits"]
    events: Bool[np.ndarray, "patients events"]
    recurrences: list[Int[np.ndarray, " patients"]]


class Replicator:
    def __init__(self, study: Study) -> None:
        design, cohort = study.design, study.cohort
        found = [measured(name, marker, cohort) for name, marker in design.markers.items()]
        seen = np.logical_or.reduce([~np.isnan(own.values) for own in found])
        if any(event.column is None for event in design.specification.recurrent.values()):
            seen &= cohort.times <= cohort.entries[cohort.who]  # later times are an outcome
        self.study, rows = study, cohort.in_time_order(seen)
        self.who, self.times = cohort.who[rows], cohort.times[rows]
        self.values = np.stack([own.values[rows] for own in found])
        extra = [np.ones(len(seen)) if own.extra is None else own.extra for own in found]
        self.extra = np.where(np.isnan(self.values), 1, np.stack(extra)[:, rows]).T
        self.limits = {
            k: np.array(limits(family, cohort, ~np.isnan(found[k].values)))[:, rows]
            for k, marker in enumerate(design.specification.markers.values())
            if isinstance(family := marker.family, CensoredGaussian)
        }
        self.periods = {name: _periods(study, name) for name in design.specification.events}

    def statistics(self, model: Model, rng: np.random.Generator) -> list[dict]:
        """Of the observed records, and of new replicates."""
        study, draws = self.study, Draws(model, self.study.cohort, self.study.histories, rng)
        b, times = draws.outcomes(study.ended)
        end = np.minimum(study.ended, times.min(1))
        values = draws.measurements(b, (self.who, self.times), self.extra)
        for k, bounds in self.limits.items():
            values[k] = at_limits(list(study.design.markers.values())[k], bounds, values[k])
        shared = ~np.isnan(self.values) & (self.times <= end[self.who])
        recurrent = list(study.design.specification.recurrent)
        observed = Record(
            np.where(shared, self.values, np.nan),
            study.events & (study.ended == end)[:, None],
            [_counts(*study.occurrences(name), end) for name in recurrent],
        )
        replicate = Record(
            np.where(shared, values, np.nan),
            times == end[:, None],
            [draws.recurrence_counts(k, b, end)[0] for k in range(len(recurrent))],
        )
        return [dict(self._of(record, end)) for record in (observed, replicate)]

    def _of(self, record: Record, end: np.ndarray) -> Statistics:
        named = self.study.design.specification
        for name, values in zip(named.markers, record.values, strict=True):
            who, seen = self.who[~np.isnan(values)], values[~np.isnan(values)]
            yield from (
                ((name, key), x) for key, x in _marker(seen, who, np.asarray(record.events.any(1)))
            )
        for name, happened in zip(named.events, record.events.T, strict=True):
            for period, (start, stop) in self.periods[name].items():
                yield (name, f"{period} events"), np.sum(happened & (start < end) & (end <= stop))
        for name, counts in zip(named.recurrent, record.recurrences, strict=True):
            yield from (
                ((name, "mean count"), counts.mean()),
                ((name, "sd of counts"), counts.std()),
            )


def _periods(study: Study, event: str) -> dict[str, tuple[float, float]]:
    """Thirds of the observed events or, with none, of the ends of follow-up."""
    times = study.occurrences(event)[0]
    cuts = np.quantile(times if len(times) else study.ended, [1 / 3, 2 / 3])
    return dict(zip(PERIODS, pairwise([-np.inf, *cuts, np.inf]), strict=True))


def _counts(times: np.ndarray, who: np.ndarray, end: np.ndarray) -> np.ndarray:
    return np.bincount(who[times <= end[who]], minlength=len(end))


def _marker(
    values: np.ndarray, who: np.ndarray, had_event: np.ndarray
) -> Iterator[tuple[str, Any]]:
    is_last = np.diff(who, append=-1) != 0
    changes, before_event = np.diff(values)[~is_last[:-1]], values[is_last & had_event[who]]
    measures: dict[str, tuple[np.ndarray, Any]] = {
        "mean": (values, np.mean),
        "sd": (values, np.std),
        "5th percentile": (values, lambda x: np.quantile(x, 0.05)),
        "95th percentile": (values, lambda x: np.quantile(x, 0.95)),
        "mean change between visits": (changes, np.mean),
        "median absolute change": (np.abs(changes), np.median),
        "mean last value before an event": (before_event, np.mean),
    }
    return ((key, measure(x) if len(x) else np.nan) for key, (x, measure) in measures.items())


def predictive_checks(study: Study, models: list[Model], seed: int, progress: bool | None) -> Any:
    import pandas as pd  # slow to import, and the kernels do not need it

    validate_event_times(models[0], study)
    replicator, rng, pairs = Replicator(study), np.random.default_rng(seed), []
    with progress_bar(len(models), progress) as report:
        for model in models:
            pairs.append(replicator.statistics(model, rng))
            report("Replicating the cohort", len(pairs))
    observed, replicated = (pd.DataFrame(side, dtype=float) for side in zip(*pairs, strict=True))
    columns = {
        "observed": observed.mean(),
        "replicated": replicated.mean(),
        "share_above": (1 + np.sign(replicated - observed)).mean() / 2,
    }
    table = pd.DataFrame(columns).set_axis(pd.MultiIndex.from_tuples(observed.columns))
    return table.dropna().rename_axis(["part", "statistic"]).reset_index()
