"""Estimates as a table, shown as text in a terminal and as HTML in a notebook."""

import html
import math
import textwrap
from collections.abc import Iterator, Mapping
from statistics import NormalDist
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxjm.design.naming import Entry
from jaxjm.errors import check_level
from jaxjm.fitting.result import Estimation, Sizes, Trouble, has_failure
from jaxjm.sampling.result import Sampling

WIDTH = 100
INTERVAL = {
    "estimate": "estimate",
    "standard_error": "std. error",
    "lower": "lower",
    "upper": "upper",
}
HAZARD_RATIOS = {
    "estimate": "estimate",
    "standard_error": "std. error",
    "hazard_ratio": "hazard ratio",
    "hazard_ratio_lower": "lower",
    "hazard_ratio_upper": "upper",
    "p_value": "p",
}
DIAGNOSTICS = {"r_hat": "R-hat", "ess_bulk": "ESS", "ess_tail": "tail ESS"}
SECTIONS = {
    "event": ("Hazard", HAZARD_RATIOS),
    "marker": ("Markers", INTERVAL | {"p_value": "p"}),
    "effects": ("Random effects", INTERVAL),
    "baseline": ("Baseline hazard", INTERVAL),
}


class Summary:
    """Estimates that print as text or HTML. `table` is in pandas, with a row per parameter."""

    def __init__(self, table: Any, notes: list[str], troubles: list[Trouble]) -> None:
        self.table = table
        self._notes = [*notes, *(x.format_message("NOT CONVERGED.") for x in troubles)]

    def __repr__(self) -> str:
        notes = "\n".join(
            textwrap.fill(note, WIDTH, subsequent_indent="  ") for note in self._notes
        )
        tables = (f"{title}\n{table.to_string()}" for title, table in self._sections())
        return "\n\n".join([notes, *tables])

    def _repr_html_(self) -> str:
        tables = (f"<h4>{title}</h4>{table.to_html()}" for title, table in self._sections())
        return f"<p>{'<br>'.join(map(html.escape, self._notes))}</p>{''.join(tables)}"

    def _sections(self) -> Iterator[tuple[str, Any]]:
        for kind, (title, columns) in SECTIONS.items():
            if len(rows := self.table[self.table["kind"] == kind]):
                labels = {key: x for key, x in (columns | DIAGNOSTICS).items() if key in rows}
                shown = rows[list(labels)].apply(lambda x: x.map(FORMATS.get(x.name, _number)))
                yield title, shown.rename(columns=labels).rename_axis(None)


def fit_summary(
    entries: list[Entry],
    errors: Float[np.ndarray, " parameters"],
    estimation: Estimation,
    criteria: Mapping[str, float],
    level: float,
) -> Summary:
    """Wald intervals, on the log scale for what must be positive."""
    check_level(level)
    _, kinds, values, positive = map(np.array, zip(*entries, strict=True))
    reach = NormalDist().inv_cdf((1 + level) / 2) * errors
    with np.errstate(all="ignore"):
        ends = [
            np.where(positive, values * np.exp(x / values), values + x) for x in (-reach, reach)
        ]
        z = np.where(np.isin(kinds, ["event", "marker"]) & ~positive, values / errors, np.nan)
    table = _table(entries, errors, ends, p_value=[math.erfc(abs(x) / math.sqrt(2)) for x in z])
    notes = [*_facts(estimation.sizes), *_method(estimation, criteria, level)]
    return Summary(table, notes, estimation.troubles)


def posterior_summary(
    entries: list[Entry],
    draws: Float[np.ndarray, "draws parameters"],
    found: Sampling,
    level: float,
) -> Summary:
    check_level(level)
    ends = list(np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0))
    diagnostics = {key: np.array(getattr(found, key), float) for key in DIAGNOSTICS}
    state = "" if has_failure(found.troubles) else ", converged"
    notes = [
        *_facts(found.sizes),
        f"NUTS on the {found.effects} likelihood{state}: {found.chains} chain(s) of "
        f"{len(draws) // found.chains:,} draws, with {len(found.divergences):,} divergence(s).",
        f"Posterior means, standard deviations and central {100 * level:g}% credible intervals.",
    ]
    return Summary(
        _table(entries, draws.std(0, ddof=1), ends, **diagnostics), notes, found.troubles
    )


def _table(entries: list[Entry], errors: np.ndarray, ends: list[np.ndarray], **more: Any) -> Any:
    import pandas as pd  # slow to import, and the kernels do not need it

    names, kinds, values, _ = map(np.array, zip(*entries, strict=True))
    with np.errstate(all="ignore"):  # a hazard ratio per second, say, may overflow
        ratios = [np.where(kinds == "event", np.exp(x), np.nan) for x in (values, *ends)]
    columns = {
        "kind": kinds,
        **dict(zip(INTERVAL, (values, errors, *ends), strict=True)),
        **more,
        **dict(zip([c for c in HAZARD_RATIOS if "ratio" in c], ratios, strict=True)),
    }
    return pd.DataFrame(columns, index=pd.Index(names, name="parameter"))


def _number(x: float) -> str:
    return "" if math.isnan(x) else f"{x:.4g}"


def _p_value(p: float) -> str:
    return "" if math.isnan(p) else "<0.0001" if p < 1e-4 else f"{p:.4f}"


FORMATS = {"p_value": _p_value, "r_hat": "{:.3f}".format}
FORMATS |= dict.fromkeys(("ess_bulk", "ess_tail"), "{:.0f}".format)


def _facts(sizes: Sizes) -> Iterator[str]:
    counts = [f"{n:,.0f} events ({name})" for name, n in sizes.events.items()]
    counts += [f"{n:,.0f} measurements ({name})" for name, n in sizes.measurements.items()]
    yield f"{sizes.patients:,.0f} patients, {', '.join(counts)}."
    if sizes.dropped_visits:
        yield f"{sizes.dropped_visits:,} visit(s) after the end of follow-up were left out."


def _method(estimation: Estimation, criteria: Mapping[str, float], level: float) -> Iterator[str]:
    figures = {"Log-likelihood": estimation.log_likelihood, **criteria}
    shown = ", ".join(f"{name} {x:.3f}" for name, x in figures.items() if not math.isnan(x))
    yield f"{shown}, {estimation.degrees_of_freedom:.3g} degrees of freedom."
    method = "Posterior mode" if estimation.priors else "Maximum likelihood"
    state = "" if has_failure(estimation.troubles) else ", converged"
    errors = "Sandwich standard errors" if estimation.robust else "Standard errors"
    yield f"{method}{state}. {errors}, and {100 * level:g}% intervals from lower to upper."
