"""Plots of an explanation's tables: points for one patient, and boxes for a cohort."""

from collections.abc import Mapping
from typing import Any

from jaxjm.errors import ArgumentError
from jaxjm.plots.drawing import (
    GUIDE,
    Axes,
    across,
    by_patient,
    finished,
    is_one_patient,
    new_or,
    rows,
    series,
    text,
    thinned,
    window_key,
)

EVIDENCE = {
    "population": "population average",
    "survival_only": "survival alone",
    "markers_only": "markers alone",
    "risk": "both (the risk)",
    "plug_in": "plug-in",
}
SENSITIVITY = {
    "narrower": "narrower effects",
    "wider": "wider effects",
    "heavier_tails": "heavier tails",
    "finer_rule": "finer rule",
}
TIMING = {
    "since_last_visit": "last visit to landmark",
    "longest_gap": "longest gap",
    "past_last_visit": "last visit to horizon",
    "past_follow_up": "horizon past the fit's data",
}
INFLUENCES = {
    "risk_without": "risk with it, less risk without it",
    "by_value": "change in risk per unit of its value",
    "by_time": "change in risk per unit of its time",
}


def _columns(ax: Axes, table: Any, names: Mapping[str, str], title: str) -> Axes:
    parts = [
        (*x, own[list(names)].to_numpy(float))
        for *x, own in series(table, "event", window_key(table))
    ]
    across(ax, parts, list(names.values()))  # type: ignore[arg-type]
    return finished(ax, title, is_empty=table[list(names)].isna().all(axis=None))


def evidence(table: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """`Explanation.evidence`: the risk as evidence is added."""
    ax = _columns(new_or(ax), rows(table, which, *EVIDENCE), EVIDENCE, "risk")
    ax.set_xlim(left=0)
    return ax


def sensitivity(table: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """`Explanation.sensitivity`: the change in risk under each other assumption."""
    found, ax = rows(table, which, "risk", *SENSITIVITY), new_or(ax)
    found = found.assign(**{name: found[name] - found["risk"] for name in SENSITIVITY})
    ax.axvline(0, **GUIDE)
    return _columns(ax, found, SENSITIVITY, "change in risk")


def timing(table: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """`Explanation.timing`: the gaps in the record, and how far past it each risk reaches."""
    found = rows(table, which, *TIMING)
    found = found[found["event"].isin(found["event"][:1])]
    ax = _columns(new_or(ax), found, TIMING, "length of time")
    longest = found[list(TIMING)].max(axis=None)
    longest = longest if longest > 0 else 1
    ax.set_xlim(-0.03 * longest, 1.05 * longest)
    return ax


def effects(table: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """`Explanation.effects`: one patient's random effects, or a cohort's variance removed."""
    found, ax = rows(table, which, "effect", "mean", "sd", "prior_sd"), new_or(ax)
    names, is_empty = found["effect"].unique().tolist(), found["mean"].isna().all()
    if not is_one_patient(found):
        across(ax, [("", "C0", by_patient(found, "effect", "variance_removed", names))], names)
        return finished(
            ax, "share of the prior variance that the record removed", is_empty=is_empty
        )
    mean, spread = (found[x].to_numpy() / found["prior_sd"].to_numpy() for x in ("mean", "sd"))
    ax.axvspan(-2, 2, color="0.9", label="population")
    across(ax, [("this patient", "C0", mean[None])], names)
    ax.hlines(range(len(names)), mean - 2 * spread, mean + 2 * spread, color="C0")
    return finished(ax, "random effect within 2 sd, in the population's sd", is_empty=is_empty)


def correlations(table: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """`Explanation.correlations`: that of each pair of random effects."""
    found, ax = rows(table, which, "effect", "other", "correlation"), new_or(ax)
    found = found.assign(pair=list(map("{} with {}".format, found["effect"], found["other"])))
    if names := found["pair"].unique().tolist():
        across(ax, [("", "C0", by_patient(found, "pair", "correlation", names))], names)
    ax.set_xlim(-1, 1)
    return finished(ax, "posterior correlation", is_empty=found["correlation"].isna().all())


def influence(
    table: Any, *, ax: "Axes | None" = None, show: str = "risk_without", **which: Any
) -> Axes:
    """`Explanation.influence`: what each measurement does to the risk, against its time.

    Args:
        show: `"risk_without"` for what it adds to the risk; `"by_value"` or `"by_time"` for a
            derivative.
    """
    if show not in INFLUENCES:
        raise ArgumentError(f"show must be one of {list(INFLUENCES)}, not {show!r:.80}.")
    found, ax = rows(table, which, "visit_time", *INFLUENCES), new_or(ax)
    style: dict[str, Any] = {} if is_one_patient(found) else {"markersize": 2, "alpha": 0.4}
    ax.axhline(0, **GUIDE)
    for label, colour, own in series(found, "marker", "event", window_key(found)):
        own = thinned(own)
        change = own["risk"] - own[show] if show == "risk_without" else own[show]
        ax.plot(own["visit_time"], change, "o", color=colour, label=label, **style)
    is_empty = found[show].isna().all()
    return finished(ax, "time of the measurement", INFLUENCES[show], is_empty=is_empty)


def comparison(table: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """Each risk's difference from the first, from `shortcuts` or `compare_predictions`."""
    found, ax = rows(table, which, "risk", "difference"), new_or(ax)
    key = "model" if "model" in found else "comparison"
    differs = found["difference"].abs().groupby(found[key], sort=False).max() > 0
    reference = (
        "joint_model" if key == "comparison" else differs.idxmin() if not differs.all() else ""
    )
    others = found[found[key] != reference]
    ax.axvline(0, **GUIDE)
    if names := others[key].unique().tolist():
        groups = series(others, "event", window_key(others))
        across(
            ax, [(x, y, by_patient(own, key, "difference", names)) for x, y, own in groups], names
        )
    title = f"risk, less that of {text(reference or 'the first model')}"
    return finished(ax, title, is_empty=others["difference"].isna().all())
