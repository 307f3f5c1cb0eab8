"""An explanation as one HTML page, which has no script and loads nothing."""

import base64
import html
import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from jaxjm import plots
from jaxjm.errors import ArgumentError, DataError
from jaxjm.explaining.explanation import explain
from jaxjm.plots.drawing import rows, text
from jaxjm.predictor import Predictor
from jaxjm.scoring.question import Question
from jaxjm.tables.cohort import Cohort

MOST_PATIENTS, MOST_HORIZONS, SHOWN_OF_COHORT, MOST_ROWS = 50, 10, 5, 200
HEAD = """<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Explanation of risks</title><style>
body {font: 15px/1.45 system-ui, sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em}
h2 {border-top: 2px solid #ccc; padding-top: 0.8em} img {width: 31em; max-width: 100%}
table {border-collapse: collapse; margin: 0.6em 0; display: block; overflow-x: auto}
th, td {font-size: 90%; padding: 0.15em 0.6em; text-align: right; border-bottom: 1px solid #ddd}
</style></head><body><h1>Explanation of risks</h1>"""
# Each table's title, and how to read it.
SECTIONS = {
    "evidence": (
        "The risk, as evidence is added",
        "population uses the covariates alone. risk adds the measurements and having had no event "
        "by the landmark, and risk_sd is its spread over the trajectories that those allow. "
        "plug_in takes one trajectory as certain, for comparison.",
    ),
    "sensitivity": (
        "Under other assumptions",
        "With half and three times the covariance of the random effects, with heavier tails, and "
        "with a finer integration rule.",
    ),
    "effects": ("Random effects", "What the record says about the patient's own trajectory."),
    "correlations": ("Their correlations", ""),
    "timing": ("Timing", "spans_ahead is past_last_visit over the time that the visits cover."),
    "influence": (
        "Each measurement's influence",
        "The risk without it, and the change in risk per unit of its value and of its time.",
    ),
}


def report(
    model: Predictor,
    cohort: Cohort,
    ids: list[Any] | None,
    landmark: Any,
    horizons: list[float],
    progress: bool | None,
) -> str:
    """On the patients with those ids. Without any, on the cohort and its highest risks."""
    if len(ids or ()) > MOST_PATIENTS or len(horizons) > MOST_HORIZONS:
        raise ArgumentError(
            f"A report takes at most {MOST_PATIENTS} ids and {MOST_HORIZONS} horizons. "
            "For more, use explain() in Python."
        )
    if not cohort.size:
        raise DataError("The tables hold no patient. Check how they were read or filtered.")
    cohort, ids = (cohort.only(cohort.among(ids)), ids) if ids else (cohort, None)
    known = model._known
    explained = explain(Question.of(known, cohort, landmark, horizons), known.plan(), progress)
    found = {name: rows(getattr(explained, name), {}) for name in SECTIONS}  # in pandas
    parts = [HEAD, *_about(model)]
    if not ids and cohort.size > SHOWN_OF_COHORT:
        ids = _highest_risks(found, cohort.model.id)
        parts += _cohort_section(found, cohort.size)
    for own in dict.fromkeys(cohort.ids.to_pylist() if ids is None else ids):
        parts += _patient_section(model, cohort, found, own, landmark, max(horizons))
    return "\n".join([*parts, "</body></html>\n"])


def _about(model: Predictor) -> Iterator[str]:
    parts = {**model.model.markers, **model.model.processes}
    formulas = "; ".join(f"{name}: {part.formula}" for name, part in parts.items())
    yield _tag("p", f"The model has {formulas}. Its parameters are taken as known.")
    for trouble in model._troubles:
        yield _tag("strong", trouble.format_message("The model did not converge."))


def _highest_risks(found: dict[str, Any], name: str) -> list[Any]:
    risks = found["evidence"].groupby(name, sort=False, observed=True)["risk"].max()
    return (
        risks.dropna().sort_values(ascending=False, kind="stable").index[:SHOWN_OF_COHORT].tolist()
    )


def _cohort_section(found: dict[str, Any], size: int) -> Iterator[str]:
    yield _tag("h2", f"The cohort of {size:,} patients")
    yield _tag(
        "p",
        f"A box has the middle half of the patients, and its whiskers 95%. The {SHOWN_OF_COHORT} "
        "patients with the highest risks follow; choose others with --id.",
    )
    flags = found["evidence"]["flag"].replace("", "none").value_counts()
    yield _table(flags.rename("risks").reset_index())
    for name, (title, _) in SECTIONS.items():
        yield from _figures(name, title, found[name])


def _patient_section(
    model: Predictor, cohort: Cohort, found: dict[str, Any], own: Any, landmark: Any, horizon: float
) -> Iterator[str]:
    name, tables = cohort.model.id, cohort.tables_of(cohort.among([own]))
    yield _tag("h2", f"{name} {own}")
    evidence = rows(found["evidence"], {name: own})
    if evidence["risk"].isna().all():
        yield _tag("p", f"There is no risk to explain: {evidence['flag'].iloc[0]}.")
        return
    for marker in model.model.markers:
        call = {
            "landmark": landmark,
            "horizon": horizon,
            "marker": marker,
            "check_inputs": cohort.policy.check_inputs,
            "duplicate_visits": cohort.policy.duplicate_visits,
        }
        yield _image(partial(plots.patient, model, *tables, **call), f"{marker} and the risk")
    for key, (title, guide) in SECTIONS.items():
        if len(table := found[key][found[key][name] == own]):
            yield from (_tag("h3", title), _tag("p", guide))
            yield from _figures(key, title, table)
            yield _table(table.drop(columns=[name, "landmark", "time"], errors="ignore"))


def _figures(key: str, title: str, table: Any) -> Iterator[str]:
    """One for each marker and event, so that there are few series."""
    splits = [name for name in ("marker", "event") if name in table and key != "timing"]
    for labels, own in table.groupby(splits, sort=False) if splits else [((), table)]:
        caption = ", ".join([title, *labels])
        yield _image(partial(getattr(plots, key), own), caption, caption)


def _image(draw: Callable[..., Any], description: str, title: str = "") -> str:
    from matplotlib.figure import Figure  # slow to import

    figure, file = Figure((6.4, 3.2 if title else 4), layout="constrained"), io.BytesIO()
    with warnings.catch_warnings():  # the page's own text has any letter that the font lacks
        warnings.filterwarnings("ignore", "Glyph")
        ax = draw(ax=figure.subplots())
        if title:
            ax.set_title(text(title), fontsize="medium")
        figure.savefig(file, format="png", dpi=130)
    data = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="{html.escape(description)}" src="data:image/png;base64,{data}">'


def _table(table: Any) -> str:
    shown = table[:MOST_ROWS].to_html(
        index=False, border=0, na_rep="", float_format="{:.4g}".format
    )
    left = len(table) - MOST_ROWS
    return shown + (_tag("p", f"{left:,} more rows are left out.") if left > 0 else "")


def _tag(name: str, content: str) -> str:
    return f"<{name}>{html.escape(content)}</{name}>"
