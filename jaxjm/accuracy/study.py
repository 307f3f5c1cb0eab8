"""Sets each rule's risks against a much tighter reference, and its error against its time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from numbers import Real
from typing import Any

import numpy as np

from jaxjm import kernels
from jaxjm.accuracy.candidates import AT_THE_PRIOR, RULES, prepared
from jaxjm.accuracy.trials import Trial
from jaxjm.errors import ArgumentError, DataError, listing, require_count, suggestion
from jaxjm.execution.ledgers import Rows
from jaxjm.execution.progress import progress_bar
from jaxjm.scoring.plans import SMALLEST_TOLERANCE
from jaxjm.scoring.question import Question
from jaxjm.tables.results import table_like

PRECISIONS = tuple(SMALLEST_TOLERANCE)
COLUMNS = ("rule", "setting", "precision", "max_error", "mean_error", "patients_per_second", "note")
MAX_SAMPLE = 10**7


@dataclass(frozen=True)
class Benchmark:
    """What `Predictor.benchmark` found: each integration rule's error and speed.

    Attributes:
        table: A row for each rule, setting and precision. `plots.accuracy` draws it.
        n_patients: How many were scored.
        reference_error: The largest estimated error of the risks that the others are set against.
    """

    table: Any
    n_patients: int
    reference_error: float
    _rows: list[dict[str, Any]] = field(repr=False)

    def cheapest(self, error: float) -> dict[str, Any]:
        """The options of `predict` for the fastest rule whose largest error was within `error`."""
        if not isinstance(error, Real) or not error > self.reference_error:
            raise ArgumentError(
                f"error must be a number above the reference's own, {self.reference_error:.1e}, "
                f"not {error!r:.80}. For a smaller one, lower reference_tolerance."
            )
        good = [x for x in self._rows if x["max_error"] <= error and x["rule"] != AT_THE_PRIOR]
        if not good:
            raise ArgumentError(f"No rule that was tried came within {error:g}. Try more rules.")
        best = max(good, key=lambda row: row["patients_per_second"])
        return best["options"] | {"precision": best["precision"]}


def benchmark(
    question: Question,
    rules: Sequence[str],
    precisions: Sequence[str],
    sample: int,
    seconds: float,
    reference_tolerance: float,
    progress: bool | None,
) -> Benchmark:
    _check(question.known.model, rules, precisions, seconds)
    plan, rows = question.known.plan(reference_tolerance), _sampled(question, sample)
    cases = list(product(precisions, rules))
    found: list[dict[str, Any]] = []
    with progress_bar(len(cases), progress) as report:
        report("Finding the reference", 0)
        reference = Trial(question, rows, question.known.model, plan).scores()
        _require_reference(question, rows, reference.risk)
        for k, (precision, name) in enumerate(cases):
            report(f"Timing {name} in {precision}", k)
            found += _settings(question, rows, reference.risk, name, precision, seconds)
        report("Timing the rules", len(cases))
    table = table_like(question.cohort, found, COLUMNS)
    return Benchmark(table, len(rows), float(reference.error.max()), found)


def _settings(
    question: Question, rows: Rows, truth: np.ndarray, name: str, precision: str, seconds: float
) -> Iterator[dict[str, Any]]:
    """Up to the first that does not apply or is too slow, whose note says so."""
    rule = RULES[name]
    for setting in rule.settings:
        row = dict.fromkeys(COLUMNS, np.nan) | {
            "rule": name,
            "setting": "" if setting is None else f"{rule.unit}={setting:g}",
            "precision": precision,
            "options": rule.options(setting),
        }
        try:
            trial = Trial(question, rows, *prepared(question.known.model, name, setting, precision))
            errors = np.abs(trial.scores(seconds).risk - truth)
        except ArgumentError as reason:
            yield row | {"note": f"Skipped. {reason}"}
            return
        n_failed = np.isnan(errors).any((1, 2)).sum()
        yield row | {
            "max_error": errors.max(),
            "mean_error": errors.mean(),
            "patients_per_second": trial.rate(),
            "note": f"It failed for {n_failed:,} patient(s)." if n_failed else "",
        }


def _sampled(question: Question, sample: int) -> Rows:
    require_count("sample", sample, 1, MAX_SAMPLE)
    if not len(rows := np.flatnonzero(question.at_risk)):
        raise DataError("No patient is at risk at the landmark. Choose an earlier one.")
    return np.random.default_rng(0).permutation(rows)[:sample]


def _require_reference(question: Question, rows: Rows, risk: np.ndarray) -> None:
    question.cohort.patients.take(rows).refuse(
        np.isnan(risk).any((1, 2)),
        "The reference is a numerical failure",
        "Look for a wild value, or remove those patients.",
    )


def _check(
    model: kernels.Model, rules: Sequence[str], precisions: Sequence[str], seconds: Any
) -> None:
    if isinstance(model.effects, kernels.DiscreteEffects):
        raise ArgumentError(
            "Discrete random effects are summed exactly, so no rule is to be chosen."
        )
    for title, given, known in (("rules", rules, RULES), ("precisions", precisions, PRECISIONS)):
        for name in [x for x in given or [""] if x not in known]:
            raise ArgumentError(
                f"{title} has {name!r}.{suggestion(name, known)} Choose from "
                f"{listing(known, len(known))}."
            )
    if not isinstance(seconds, Real) or not float(seconds) > 0:
        raise ArgumentError(f"seconds must be a positive number, not {seconds!r:.80}.")
