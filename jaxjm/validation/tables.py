"""The tables of a validation: metrics, and the curves behind them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from statistics import NormalDist
from typing import Any

import numpy as np

from jaxjm.errors import ArgumentError, check_level, checked_times, require_count
from jaxjm.execution.threads import map_in_threads
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.results import flag_text, table_like
from jaxjm.validation import metrics
from jaxjm.validation.landmarked import Landmarked
from jaxjm.validation.metrics import Measure, Trial

THRESHOLDS = (0.05, 0.1, 0.2)
CURVE_THRESHOLDS = tuple(k / 100 for k in range(2, 62, 2))
MAX_POINTS = 1000
KEYS, ESTIMATE = ("landmark", "horizon", "event"), ("estimate", "standard_error", "lower", "upper")
COUNTS = ("n_at_risk", "n_events", "n_implausible", "flag")
SHARE, ANY = (0.0, 1.0), (-np.inf, np.inf)
RANGES = dict.fromkeys(("auc", "brier", "integrated_brier"), SHARE) | {
    "observed_over_expected": (0.0, np.inf)
}

Row = dict[str, Any]


class Validation:
    """Risks beside what then happened, from `Predictor.validate` or `JointModel.cross_validate`.

    Each method returns a table of the same kind as the visits, by landmark, horizon and event.
    Estimates are weighted for censoring. Intervals have the probability `level`, and take the risks
    as given.
    """

    def __init__(
        self, cohort: Cohort, parts: list[Landmarked], horizons: Any, censoring: str
    ) -> None:
        self._cohort, self._parts, self._censoring = cohort, parts, censoring
        self._horizons = checked_times("horizons", horizons).tolist()
        self._as_label = str if any(isinstance(x.label, str) for x in parts) else float

    def __repr__(self) -> str:
        landmarks = [part.label for part in self._parts]
        return f"<Validation at the landmarks {landmarks} and the horizons {self._horizons}>"

    def metrics(
        self,
        thresholds: float | Sequence[float] = THRESHOLDS,
        *,
        level: float = 0.95,
        minus: "Validation | None" = None,
    ) -> Any:
        """The AUC, Brier scores, calibration and net benefit, with a row for each `metric`.

        Args:
            thresholds: The risks from which patients would be treated, for the net benefit.
            minus: Other risks for the same patients. Each row is then the paired difference,
                with this validation's censoring weights on both sides.
        """
        checked = _checked(thresholds)
        others = None if minus is None else self._paired(minus)

        def rows(k: int, event: int, place: int) -> Iterator[Row]:
            found = _measured(self._parts[k], event, place, checked)
            if others is not None:
                pairs = zip(found, _measured(others[k], event, place, checked), strict=True)
                found = ((name, own - other) for (name, own), (_, other) in pairs)
            for name, own in found:
                limits = RANGES.get(name, ANY) if others is None else ANY
                yield {"metric": name} | _estimate(own, level, limits)

        return self._table(rows, ("metric", *ESTIMATE), level, others)

    def roc(self, points: int = 50, *, level: float = 0.95) -> Any:
        """The `sensitivity` and `specificity` of a risk at or above each `threshold`.

        Args:
            points: How many quantiles of the risks to take as thresholds.
        """
        require_count("points", points, 1, MAX_POINTS)

        def rows(trial: Trial) -> Iterator[Row]:
            cases, controls = trial.case_weights, trial.control_weights
            for threshold in [*_quantiles(trial.risk, points), np.inf]:
                found = {
                    "sensitivity": trial.share(cases, trial.risk >= threshold, "no_events"),
                    "specificity": trial.share(controls, trial.risk < threshold, "no_controls"),
                }
                row: Row = {"threshold": threshold, "flag": trial.lack}
                for name, own in found.items():
                    numbers = _estimate(own, level, SHARE)
                    row |= {name: own.value} | {f"{name}_{x}": numbers[x] for x in ESTIMATE[2:]}
                yield row

        names = [x + y for x in ("sensitivity", "specificity") for y in ("", "_lower", "_upper")]
        return self._curve(rows, ("threshold", *names), level)

    def calibration(self, groups: int = 10, *, level: float = 0.95) -> Any:
        """The mean `risk` and the observed `estimate`, in that many equal groups by risk."""
        require_count("groups", groups, 1, MAX_POINTS)

        def rows(trial: Trial) -> Iterator[Row]:
            places = np.searchsorted(_quantiles(trial.risk, groups), trial.risk, "right")
            for inside in (places == k for k in np.unique(places)):
                observed = trial.share(trial.window.weights * inside, trial.cases, "all_censored")
                about = {"risk": float(trial.risk[inside].mean()), "n_patients": int(inside.sum())}
                yield about | _estimate(observed, level, SHARE)

        return self._curve(rows, ("risk", "n_patients", *ESTIMATE), level)

    def net_benefit(
        self, thresholds: float | Sequence[float] = CURVE_THRESHOLDS, *, level: float = 0.95
    ) -> Any:
        """The decision curve: the net benefit of treating from each of those risks.

        `treat_all` is that of treating everyone.
        """
        checked = _checked(thresholds)

        def rows(trial: Trial) -> Iterator[Row]:
            for threshold in checked:
                of_all = metrics.net_benefit(trial, threshold, treat_all=True).value
                found = _estimate(metrics.net_benefit(trial, threshold), level, ANY)
                yield {"threshold": threshold, "treat_all": of_all} | found

        return self._curve(rows, ("threshold", *ESTIMATE, "treat_all"), level)

    def _curve(self, rows: Callable[[Trial], Iterator[Row]], names: tuple, level: float) -> Any:
        def guarded(k: int, event: int, place: int) -> Iterator[Row]:
            trial = self._parts[k].trial(event, place)
            if fault := trial.window.fault:
                return iter([dict.fromkeys(names, np.nan) | {"flag": fault}])
            return rows(trial)

        return self._table(guarded, names, level)

    def _table(
        self,
        rows: Callable[..., Iterator[Row]],
        names: tuple,
        level: float,
        others: list[Landmarked] | None = None,
    ) -> Any:
        """`rows(landmark, event, place in the grid)`, after the columns that those share."""
        check_level(level)
        events = list(self._cohort.model.events)

        def work(key: tuple[int, float, int]) -> list[Row]:
            (k, horizon, event), part = key, self._parts[key[0]]
            place = int(np.searchsorted(part.grid, horizon))
            trial = part.trial(event, place)
            risk_flags = (part.flags | (others or self._parts)[k].flags)[event]

            def join_flags(row: Row) -> str:
                # The integrated score also uses the risks and weights at the earlier times.
                used = slice(0 if row.get("metric") == "integrated_brier" else place, place + 1)
                warnings = dict.fromkeys(x for w in part.windows[used] for x in w.warnings)
                text = flag_text(np.bitwise_or.reduce(risk_flags[used]))
                return "; ".join(filter(None, (row["flag"], *warnings, text)))

            shared = dict(
                zip(KEYS, (self._as_label(part.label), horizon, events[event]), strict=True)
            )
            shared |= {"n_at_risk": trial.window.size, "n_events": int(trial.cases.sum())}
            shared["n_implausible"] = part.implausible_count
            return [shared | row | {"flag": join_flags(row)} for row in rows(k, event, place)]

        keys = [
            (k, horizon, event)
            for k in range(len(self._parts))
            for horizon in self._horizons
            for event in range(len(events))
        ]
        found = [row for own in map_in_threads(work, keys) for row in own]
        return table_like(self._cohort, found, (*KEYS, *names, *COUNTS))

    def _paired(self, other: "Validation") -> list[Landmarked]:
        def identity(own: "Validation") -> list[Any]:
            parts = [(x.label, x.follow_up.outcomes) for x in own._parts]
            return [own._cohort.ids, list(own._cohort.model.events), own._horizons, parts]

        if not isinstance(other, Validation) or identity(self) != identity(other):
            raise ArgumentError(
                "minus must be a validation of the same patients in the same order, with the same "
                "outcomes, landmarks and horizons."
            )
        if other._censoring != self._censoring:
            raise ArgumentError(
                f"minus has censoring={other._censoring!r}, but this validation has "
                f"censoring={self._censoring!r}. Give both the same value."
            )
        # Two models' censoring weights can differ, which is no difference between their risks.
        pairs = zip(other._parts, self._parts, strict=True)
        return [replace(subtrahend, windows=minuend.windows) for subtrahend, minuend in pairs]


def _measured(
    part: Landmarked, event: int, place: int, thresholds: list[float]
) -> Iterator[tuple[str, Measure]]:
    """One at a time, since each holds a number for every patient."""
    trial = part.trial(event, place)
    measures: dict[str, Callable[[], Measure]] = {
        "auc": partial(metrics.auc, trial),
        "brier": partial(part.compute_brier, event, place),
        "integrated_brier": partial(part.integrated_brier, event, place),
        "calibration_slope": partial(metrics.calibration_slope, trial),
        "observed_over_expected": partial(metrics.observed_over_expected, trial),
        **{f"net_benefit({x:g})": partial(metrics.net_benefit, trial, x) for x in thresholds},
    }
    for name, measure in measures.items():
        yield name, Measure.undefined(fault) if (fault := trial.window.fault) else measure()


def _estimate(measure: Measure, level: float, limits: tuple[float, float]) -> Row:
    error, z = measure.standard_error(), NormalDist().inv_cdf((1 + level) / 2)
    numbers = (measure.value, error, *np.clip(measure.interval(z, error), *limits).tolist())
    return dict(zip(ESTIMATE, numbers, strict=True), flag=measure.reason)


def _quantiles(risk: np.ndarray, count: int) -> list[float]:
    """Distinct risks that start that many equal groups."""
    return np.unique(np.sort(risk)[np.arange(count) * len(risk) // count]).tolist()


def _checked(thresholds: Any) -> list[float]:
    found = list(thresholds) if np.iterable(thresholds) else [thresholds]
    if len(found) > MAX_POINTS or not all(isinstance(x, Real) and 0 < float(x) < 1 for x in found):
        raise ArgumentError(
            f"thresholds must be at most {MAX_POINTS:,} risks between 0 and 1, such as "
            f"[0.1, 0.2], not {thresholds!r:.80}."
        )
    return list(map(float, found))
