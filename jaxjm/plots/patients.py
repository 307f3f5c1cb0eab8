"""Plots of one patient over time."""

from typing import Any

import numpy as np

from jaxjm.design.formulas import parse
from jaxjm.errors import ArgumentError, checked_times, listing
from jaxjm.plots.drawing import BAND, GUIDE, Axes, finished, new_or, rows, series, text, window_key
from jaxjm.predictor import Predictor
from jaxjm.scoring.question import Question
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.policy import InputPolicy

POINTS = 64


def patient(
    model: Predictor,
    visits: Any,
    patients: Any = None,
    *,
    landmark: Any,
    horizon: float,
    id: Any = None,
    marker: str | None = None,
    uncertainty: bool = False,
    check_inputs: bool = True,
    duplicate_visits: str = "raise",
    ax: "Axes | None" = None,
) -> Axes:
    """The measurements and the trajectory up to the landmark, and then the risk of each event.

    The tables, `landmark`, `check_inputs` and `duplicate_visits` are as in `Predictor.predict`. The
    risks, which go on for `horizon`, have a second scale on the right.

    Args:
        id: The patient's, unless the tables have only one.
        marker: By default the model's first.
        uncertainty: Adds the risk's interval, as in `predict`.
    """
    policy = InputPolicy(check_inputs, duplicate_visits)
    tables = _one_patient(model._join(visits, patients, policy, landmark), id)
    name = _marker(model, marker)
    question = model._ask(*tables, policy, landmark, checked_times("horizon", [horizon]))
    start, end = float(question.start[0]), float(question.ends[0, 0])
    first_time = np.min(question.histories.visits()[1], initial=question.known.start_time)
    times = np.linspace(max(min(first_time, start), 0), max(start, 0), POINTS).tolist()
    options = {
        "landmark": landmark,
        "check_inputs": check_inputs,
        "duplicate_visits": duplicate_visits,
    }
    curve = model.risk_curve(*tables, horizon=horizon, uncertainty=uncertainty, **options)
    path = model.forecast(*tables, times=times, **options)
    ax, curve = new_or(ax), rows(curve, {})
    _trajectory(ax, question, name, rows(path, {"marker": name}))
    ax.axvline(start, **GUIDE)
    ax.set(xlabel=text(model.model.unit or model.model.time), ylabel=_response(model, name))
    ax.set_title(_title(question, curve), fontsize="medium")
    _risks_on_the_right(ax, curve)
    ax.set_xlim(right=end + 0.02 * (end - min(start, times[0])) or None)
    return ax


def _one_patient(cohort: Cohort, id: Any) -> tuple[Any, Any]:
    if isinstance(id, list | tuple) or (id is None and cohort.size != 1):
        raise ArgumentError(f"The tables have {cohort.size:,} patients. Choose one with id=.")
    return cohort.tables_of(cohort.among(cohort.ids.to_pylist() if id is None else [id]))


def _marker(model: Predictor, marker: str | None) -> str:
    names = list(model.model.markers)
    if marker not in (None, *names):
        raise ArgumentError(f"marker must be one of {listing(names, 20)}, not {marker!r}.")
    return marker or names[0]


def _title(question: Question, curve: Any) -> str:
    cohort = question.cohort
    flags = dict.fromkeys(x for own in curve["flag"] for x in own.split("; ") if x)
    title = f"{cohort.model.id} {cohort.ids[0].as_py()}, landmark {question.start[0]:.4g}"
    return text(title + (f" ({', '.join(flags)})" if flags else ""))


def _risks_on_the_right(ax: Axes, curve: Any) -> None:
    """With one legend for both scales."""
    right = _risks(ax.twinx(), curve, first_colour=1, is_named=True)
    right.set(ylim=(0, 1), ylabel="risk since the landmark")
    handles = [x for own in (ax, right) for x in own.get_legend_handles_labels()[0]]
    right.legend(handles=handles, fontsize="small", loc="upper left")


def _trajectory(ax: Axes, question: Question, name: str, path: Any) -> None:
    """A marker with a link function is drawn on the scale of its measurements."""
    k = list(question.known.design.markers).index(name)
    own, shown = question.histories.markers[k], ("latent", "latent_lower", "latent_upper")
    labels = ("trajectory", "95% band")
    if k in question.known.model.family_markers:
        shown, labels = ("expected", "lower", "upper"), ("expected", "95% of measurements")
    middle, lower, upper = (path[column].to_numpy(float) for column in shown)
    if path["time"].max() > path["time"].min():
        ax.plot(path["time"], middle, color="C0", label=labels[0])
        ax.fill_between(path["time"], lower, upper, color="C0", label=labels[1], **BAND)
    else:
        ax.vlines(
            path["time"].max(),
            lower[0],
            upper[0],
            color="C0",
            alpha=0.3,
            linewidth=8,
            label=labels[1],
        )
    if n := own.counts[0]:
        ax.plot(own.times[:n], own.values[:n], "o", color="black", markersize=4, label="measured")
    bottom, top = ax.get_ylim()
    ax.set_ylim(bottom, top + 0.35 * (top - bottom))  # room for the legend


def _response(model: Predictor, name: str) -> str:
    return text(parse(model.model.markers[name].formula).response_text)


def _risks(ax: Axes, table: Any, first_colour: int = 0, *, is_named: bool = False) -> Axes:
    for k, (label, _, own) in enumerate(series(table, table.columns[0], "event"), first_colour):
        name = f"risk of {text(own['event'].iloc[0])}" if is_named else label
        own = own.sort_values("time")
        ax.plot(own["time"], own["risk"], color=f"C{k}", label=name)
        if "lower" in own:
            ax.fill_between(
                own["time"],
                own["lower"],
                own["upper"],
                color=f"C{k}",
                label="95% interval" * is_named,
                **BAND,
            )
    return ax


def risk_curve(table: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """Each patient's risk against time, from `risk_curve` or `predict`."""
    found = rows(table, which, "time", "event", "risk")
    ax = _risks(new_or(ax), found)
    ax.set_ylim(bottom=0)
    return finished(ax, "time", "risk since the landmark", is_empty=found["risk"].isna().all())


def risk_history(table: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """The risk within each horizon against the time of the visit, from `risk_history`."""
    found, ax = rows(table, which, "landmark", "horizon", "event", "risk"), new_or(ax)
    for label, colour, own in series(found, found.columns[0], "event", "horizon"):
        ax.plot(own["landmark"], own["risk"], "o-", color=colour, label=label, markersize=4)
    ax.set_ylim(bottom=0)
    is_empty = found["risk"].isna().all()
    return finished(ax, "time of the visit", "risk within the horizon", is_empty=is_empty)


def forecast(table: Any, *, ax: "Axes | None" = None, latent: bool = True, **which: Any) -> Axes:
    """From `forecast`: the latent marker with its band or, without `latent`, a measurement."""
    shown = ("latent", "latent_lower", "latent_upper") if latent else ("expected", "lower", "upper")
    found, ax = rows(table, which, "time", "marker", *shown), new_or(ax)
    for label, colour, own in series(found, found.columns[0], "marker"):
        own = own.sort_values("time")
        ax.plot(own["time"], own[shown[0]], color=colour, label=label)
        ax.fill_between(own["time"], own[shown[1]], own[shown[2]], color=colour, **BAND)
    for start in found["landmark"].unique():
        ax.axvline(start, **GUIDE)
    title = "latent marker" if latent else "measurement"
    return finished(ax, "time", title, is_empty=found[shown[0]].isna().all())


def next_measurement(table: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """The share of variance removed by each delay, from `next_measurement`; a cohort's mean."""
    found, ax = rows(table, which, "delay", "marker", "variance_removed"), new_or(ax)
    for label, colour, own in series(found, "marker", "event", window_key(found)):
        ax.plot(own.groupby("delay")["variance_removed"].mean(), "o-", color=colour, label=label)
    ax.set_ylim(0, 1)
    titles = ("time from the landmark to one more measurement", "share of risk's variance removed")
    return finished(ax, *titles, is_empty=found["variance_removed"].isna().all())
