"""Plots of a validation's tables, with their confidence intervals."""

from typing import Any

from jaxjm.plots.drawing import BAND, GUIDE, Axes, finished, new_or, rows, series, text

KEYS = ("landmark", "event", "horizon")


def _with_bars(ax: Axes, own: Any, x: str, label: str, colour: str) -> None:
    ax.plot(own[x], own["estimate"], "o-", color=colour, label=label, markersize=4)
    ax.vlines(own[x], own["lower"], own["upper"], color=colour, alpha=0.5)


def metric(table: Any, name: str = "auc", *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """The metric `name` against the horizon, with intervals, from `evaluate`."""
    found, ax = rows(table, {"metric": name, **which}, "metric", "estimate"), new_or(ax)
    for label, colour, own in series(found, *KEYS[:2]):
        _with_bars(ax, own.sort_values("horizon"), "horizon", label, colour)
    return finished(ax, "horizon", text(name), is_empty=found["estimate"].isna().all())


def roc(table: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """The ROC curve, from `Validation.roc`. The band is the sensitivity's."""
    found, ax = rows(table, which, "sensitivity", "specificity"), new_or(ax)
    ax.plot([0, 1], [0, 1], **GUIDE)
    for label, colour, own in series(found, *KEYS):
        x, ends = 1 - own["specificity"], (own["sensitivity_lower"], own["sensitivity_upper"])
        ax.plot(x, own["sensitivity"], color=colour, label=label)
        ax.fill_between(x, *ends, color=colour, **BAND)
    is_empty = found["sensitivity"].isna().all()
    return finished(ax, "1 - specificity", "sensitivity", is_empty=is_empty)


def calibration(table: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """The observed risk against the predicted, from `Validation.calibration`."""
    found, ax = rows(table, which, "risk", "estimate"), new_or(ax)
    ax.axline((0, 0), slope=1, **GUIDE)
    for label, colour, own in series(found, *KEYS):
        _with_bars(ax, own, "risk", label, colour)
    return finished(ax, "predicted risk", "observed risk", is_empty=found["estimate"].isna().all())


def net_benefit(table: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """The decision curve, from `Validation.net_benefit`. Treating nobody has 0."""
    found, ax = rows(table, which, "threshold", "treat_all"), new_or(ax)
    ax.axhline(0, **GUIDE)
    for label, colour, own in series(found, *KEYS):
        ax.plot(own["threshold"], own["estimate"], color=colour, label=label or "by risk")
        ax.fill_between(own["threshold"], own["lower"], own["upper"], color=colour, **BAND)
        ax.plot(own["threshold"], own["treat_all"], ":", color=colour)
    ax.plot([], [], ":", color="0.3", label="treating everyone")
    if (top := found["upper"].max()) > 0:
        ax.set_ylim(-0.2 * top, 1.1 * top)
    is_empty = found["estimate"].isna().all()
    return finished(ax, "risk from which to treat", "net benefit", is_empty=is_empty)
