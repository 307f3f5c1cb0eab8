"""Runs every check on a cohort, and makes their tables."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np

from jaxjm.checking.events import Exposure
from jaxjm.checking.markers import Residuals, marker_residuals
from jaxjm.checking.tests import Test, grouped
from jaxjm.checking.visits import Waits, visit_intensity
from jaxjm.design.expressions import Variable
from jaxjm.design.records import Study
from jaxjm.design.start_times import validate_event_times
from jaxjm.kernels import Model
from jaxjm.scoring.plans import Plan
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.results import Labels, flag_text, long_table, table_like

VARIOGRAM = ("marker", "lag", "n_pairs", "semivariance", "expected", "standard_error", "flag")
VISITS = ("marker", "rate_ratio", "lower", "upper", "p_value", "flag")
FALSE_ALARMS = 0.05  # the chance that any test fires, under the model


@dataclass(frozen=True)
class Checks:
    """What `Predictor.check` found, as tables of the same kind as the visits.

    Each table's `flag` marks the rows that use an integral which failed or missed its tolerance.

    Attributes:
        tests: Each check's `p_value`, and whether it `fires` once their number is allowed for.
        residuals: Each measurement against its forecast from the record before it.
        outliers: The residuals that are too far out for a cohort of this size, worst first.
        variogram: The residuals' semivariance, by the time between two measurements.
        events: Each patient's Cox-Snell and martingale residuals, for each event.
        visit_intensity: The ratio of visit rates for one standard deviation more of each marker.
    """

    tests: Any
    residuals: Any
    outliers: Any
    variogram: Any
    events: Any
    visit_intensity: Any

    def __repr__(self) -> str:
        rows = nw.from_native(self.tests, eager_only=True).rows(named=True)
        fired = [f"{row['check']} of {row['subject']}" for row in rows if row["fires"]]
        flagged_count = sum(bool(row["flag"]) for row in rows)
        caveat = f"; {flagged_count} NOT RELIABLE: see tests' flag" if flagged_count else ""
        return f"<Checks: of {len(rows)} tests, {', '.join(fired) or 'none'} fired{caveat}>"


def check(
    model: Model, study: Study, against: Sequence[str], plan: Plan, progress: bool | None
) -> Checks:
    validate_event_times(model, study)
    study = replace(study, histories=study.histories.in_time_order())
    cohort, names, groupings = study.cohort, list(study.design.markers), _groupings(study, against)
    residuals, waits = marker_residuals(model, study, plan, progress), Waits.of(study)
    trusted = study.histories.without([own.outlier for own in residuals])
    study = replace(study, histories=trusted)
    exposure = Exposure.of(model, study, plan, progress)
    visits = list(visit_intensity(model, study, waits, plan, progress))
    tests: list[tuple[Test, int]] = []
    variogram_tests: list[tuple[Test, int]] = []
    variogram_rows: list[dict[str, Any]] = []
    for name, marker in zip(names, residuals, strict=True):
        flags = int(np.bitwise_or.reduce(marker.flags))
        tests += ((test, flags) for test in marker.tests(name))
        rows, variogram_test = marker.variogram(name)
        variogram_tests.append((variogram_test, flags))
        variogram_rows += (row | {"flag": flag_text(flags)} for row in rows)
    tests += variogram_tests + [(test, flags) for _, test, flags in visits]
    event_flags = int(np.bitwise_or.reduce(exposure.flags))
    for k, name in enumerate(cohort.model.events):
        tests += ((test, event_flags) for test in exposure.tests(k, name, study, groupings))
    every_residual, outliers = _residual_tables(cohort, names, residuals)
    return Checks(
        _tests_table(cohort, tests),
        every_residual,
        outliers,
        table_like(cohort, variogram_rows, VARIOGRAM),
        _events_table(study, exposure),
        table_like(cohort, [row | {"flag": flag_text(flags)} for row, _, flags in visits], VISITS),
    )


def _groupings(study: Study, against: Sequence[str]) -> dict[str, np.ndarray]:
    """Each patient's group by the model's own covariates at entry, and by any others."""
    cohort = study.cohort
    at_entry = study.histories.covariates_at(np.arange(cohort.size), cohort.entries)
    names = (x.name if isinstance(x, Variable) else y for x, y in study.design.covariates.items())
    found = dict(zip(names, map(grouped, at_entry.T), strict=True))
    return found | {name: _groups_by(cohort, name) for name in against}


def _groups_by(cohort: Cohort, name: str) -> np.ndarray:
    column = cohort.covariate_column(name)
    if column.is_categorical and not column.is_numbers_as_text and (levels := column.levels()):
        return cohort.covariate(name, lambda own: own.codes(levels)).astype(int)
    return grouped(cohort.covariate(name))


def _tests_table(cohort: Cohort, tests: list[tuple[Test, int]]) -> Any:
    least = FALSE_ALARMS / max(1, sum(not np.isnan(test.p_value) for test, _ in tests))
    rows = [
        test._asdict() | {"fires": bool(test.p_value < least), "flag": flag_text(flags)}
        for test, flags in tests
    ]
    return table_like(cohort, rows, (*Test._fields, "fires", "flag"))


def _residual_tables(cohort: Cohort, names: list[str], parts: list[Residuals]) -> list[Any]:
    """Of all the measurements by patient, and of the outliers, worst first."""
    found = Residuals(*map(np.concatenate, zip(*parts, strict=True)))
    markers = np.repeat(np.arange(len(parts)), [len(part.who) for part in parts])
    outliers = np.flatnonzero(found.outlier)
    outliers = outliers[np.argsort(-np.abs(found.residual[outliers]), kind="stable")]
    return [
        long_table(
            cohort,
            found.who[rows],
            marker=Labels(names, markers[rows]),
            **{name: getattr(found, name)[rows] for name in found._fields[1:-1]},
            flag=Labels.of_flags(found.flags[rows]),
        )
        for rows in (np.argsort(found.who, kind="stable"), outliers)
    ]


def _events_table(study: Study, exposure: Exposure) -> Any:
    return long_table(
        study.cohort,
        np.arange(study.cohort.size)[:, None],
        event=Labels.along(study.cohort.model.events),
        time=study.ended[:, None],
        happened=study.events,
        cox_snell=exposure.cox_snell,
        martingale=study.events - exposure.cox_snell,
        flag=Labels.of_flags(exposure.flags[:, None]),
    )
