"""Plots of a model's checks."""

from typing import Any

import numpy as np

from jaxjm.checking.tests import grouped
from jaxjm.errors import ArgumentError
from jaxjm.plots.drawing import GUIDE, Axes, across, finished, new_or, rows, series, text, thinned

N_GROUPS = 10
AGAINST = {"visit_time": "time of the measurement", "gap": "time since the previous measurement"}


def _scatter(ax: Axes, table: Any, x: str, y: str, label: str, colour: str) -> None:
    """With the mean in each group by x, and two standard errors."""
    table = table.dropna(subset=[x, y])
    shown = thinned(table)
    ax.plot(shown[x], shown[y], ".", color=colour, markersize=2, alpha=0.3, rasterized=True)
    groups = table.groupby(grouped(table[x].to_numpy(float), N_GROUPS))
    means, errors = groups[[x, y]].mean(), 2 * groups[y].sem()
    style: dict[str, Any] = {"color": colour, "markeredgecolor": "black", "ecolor": "black"}
    ax.errorbar(means[x], means[y], errors, fmt="o", label=label or "mean, within 2 se", **style)


def residuals(
    table: Any, *, ax: "Axes | None" = None, against: str = "visit_time", **which: Any
) -> Axes:
    """`Checks.residuals` against the visit time or, with `against="gap"`, the gap before it."""
    if against not in AGAINST:
        raise ArgumentError(f"against must be one of {list(AGAINST)}, not {against!r:.80}.")
    found, ax = rows(table, which, "residual", "outlier", against), new_or(ax)
    ax.axhline(0, **GUIDE)
    for label, colour, own in series(found, "marker"):
        _scatter(ax, own[~own["outlier"]], against, "residual", label, colour)
    if len(wild := found[found["outlier"]]):
        ax.plot(wild[against], wild["residual"], "x", color="C3", label="outlier")
    return finished(ax, AGAINST[against], "residual", is_empty=found[against].isna().all())


def variogram(table: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """`Checks.variogram`: the residuals' semivariance, beside that without correlation."""
    found, ax = rows(table, which, "lag", "semivariance"), new_or(ax)
    for label, colour, own in series(found, "marker"):
        errors, name = 2 * own["standard_error"], label or "observed, within 2 se"
        ax.errorbar(own["lag"], own["semivariance"], errors, fmt="o-", color=colour, label=name)
        ax.plot(
            own["lag"],
            own["expected"],
            "--",
            color=colour,
            label=f"{label} if uncorrelated".strip(),
        )
    ax.set_ylim(bottom=0)
    return finished(ax, "time between measurements", "semivariance", is_empty=found.empty)


def cox_snell(table: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """The Cox-Snell residuals' cumulative hazard, from `Checks.events`. Expect the diagonal."""
    found, ax = rows(table, which, "cox_snell", "happened"), new_or(ax)
    ax.axline((0, 0), slope=1, **GUIDE)
    for label, colour, own in series(found, "event"):
        own = own.sort_values("cox_snell")
        own = own.assign(hazard=np.cumsum(own["happened"] / np.arange(len(own), 0, -1)))
        own = thinned(own[own["happened"]])
        ax.step(own["cox_snell"], own["hazard"], where="post", color=colour, label=label)
    is_empty = not found["happened"].any()
    return finished(ax, "Cox-Snell residual", "its cumulative hazard", is_empty=is_empty)


def martingale(table: Any, against: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """The martingale residuals in `Checks.events`, against a table of the id and one number."""
    found, ax = rows(table, which, "martingale"), new_or(ax)
    name = found.columns[0]
    about = rows(against, {}, name).set_index(name)
    if about.shape[1] != 1 or not about.index.is_unique or about.dtypes.iloc[0].kind not in "biuf":
        raise ArgumentError(f"against must have a row per patient: {name!r}, and one number.")
    if not found[name].isin(about.index).all():
        raise ArgumentError(
            f"against lacks some of the patients, or its {name!r} has another type."
        )
    found = found.assign(x=about.iloc[:, 0].reindex(found[name]).to_numpy(float))
    ax.axhline(0, **GUIDE)
    for label, colour, own in series(found, "event"):
        _scatter(ax, own, "x", "martingale", label, colour)
    return finished(ax, text(about.columns[0]), "martingale residual")


def visit_intensity(table: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """`Checks.visit_intensity`: each marker's ratio of visit rates, with its interval."""
    found, ax = rows(table, which, "marker", "rate_ratio"), new_or(ax)
    ax.axvline(1, **GUIDE)
    across(ax, [("", "C0", found["rate_ratio"].to_numpy(float)[None])], found["marker"].tolist())
    ax.hlines(range(len(found)), found["lower"], found["upper"], color="C0")
    title = "ratio of visit rates, per sd of the marker so far"
    return finished(ax, title, is_empty=found["rate_ratio"].isna().all())
