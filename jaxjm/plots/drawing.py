"""What the plots share: their axes, their choice of rows, and their labels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import narwhals as nw
import numpy as np

from jaxjm.errors import ArgumentError, listing, suggestion

if TYPE_CHECKING:  # Matplotlib is slow to import
    import matplotlib.axes

Axes: TypeAlias = "matplotlib.axes.Axes"

MOST_SERIES, MOST_POINTS, LEGEND_COLUMNS = 10, 20_000, 3
GUIDE: dict[str, Any] = {"color": "0.4", "linewidth": 0.8, "linestyle": "--"}
BAND: dict[str, Any] = {"alpha": 0.2, "linewidth": 0}


def new_or(ax: "Axes | None") -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def text(value: object) -> str:
    """As it stands: Matplotlib reads `$` as mathematics, and hides a label that starts with `_`."""
    shown = f"{value:.4g}" if isinstance(value, float) else str(value)
    return (" " * shown.startswith("_") + shown).replace("$", r"\$")


def rows(table: Any, which: Mapping[str, Any], *needed: str) -> Any:
    """The chosen rows, in pandas."""
    frame = nw.from_native(table, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame) or not set(needed) <= set(frame.columns):
        raise ArgumentError(f"This plot takes a table with the columns {listing(needed)}.")
    found = frame.to_pandas()
    for name, value in which.items():
        if name not in found:
            raise ArgumentError(
                f"The table has no column {name!r}.{suggestion(name, frame.columns)}"
            )
        values = list(value) if isinstance(value, list | tuple) else [value]
        if not (chosen := found[name].isin(values)).any() and len(found):
            raise ArgumentError(
                f"No row has {name}={value!r}. It has {listing(found[name].unique().tolist())}."
            )
        found = found[chosen]
    return found


def series(table: Any, *keys: str) -> Iterator[tuple[str, str, Any]]:
    """A label, a colour and the rows, for each combination of the keys that vary."""
    varying = [key for key in dict.fromkeys(keys) if table[key].nunique() > 1]
    groups = table.groupby(varying, sort=False, observed=True) if varying else [((), table)]
    if len(groups) > MOST_SERIES:
        raise ArgumentError(
            f"That would draw {len(groups):,} series, past the limit of {MOST_SERIES}. Choose "
            f"some, as in {varying[0]}={table[varying[0]].tolist()[0]!r}."
        )
    for k, (values, own) in enumerate(groups):
        pairs = zip(varying, values, strict=True)
        yield ", ".join(_named(key, value) for key, value in pairs), f"C{k}", own


def _named(key: str, value: object) -> str:
    return text(value) if key in ("event", "marker") else f"{text(key)} {text(value)}"


def thinned(table: Any) -> Any:
    """Evenly, to as many points as a scatter can show."""
    return table[:: max(1, -(-len(table) // MOST_POINTS))]


def window_key(table: Any) -> str:
    """What patients share: the horizon or, after `times=` and their own landmarks, the time."""
    return (
        "time"
        if "time" in table and table["time"].nunique() < table["horizon"].nunique()
        else "horizon"
    )


def by_patient(table: Any, key: str, value: str, names: list[str]) -> np.ndarray:
    """A column for each of those names in the column `key`."""
    cells = table.groupby([table.columns[0], key], observed=True)[value].mean()
    return cells.unstack().reindex(columns=names).to_numpy(float)


def is_one_patient(table: Any) -> bool:
    return table.iloc[:, 0].nunique() <= 1


def across(ax: Axes, parts: Sequence[tuple[str, str, Any]], names: Sequence[str]) -> None:
    """For each series, a row of each name: one patient's points, or a cohort's boxes.

    A series has a label, a colour, and values by patient and name.
    """
    height = 0.7 / len(parts)
    for k, (label, colour, values) in enumerate(parts):
        y = np.arange(len(names)) + height * (k - (len(parts) - 1) / 2)
        if len(values) == 1:
            ax.plot(values[0], y, "o", color=colour, label=label)
            continue
        ax.boxplot(
            [x[np.isfinite(x)] for x in values.T],
            positions=y,
            widths=0.8 * height,
            whis=(2.5, 97.5),
            orientation="horizontal",
            showfliers=False,
            patch_artist=True,
            manage_ticks=False,
            boxprops={"facecolor": colour, "alpha": 0.6},
            medianprops={"color": "black"},
            label=label,
        )
    ax.set_yticks(range(len(names)), list(map(text, names)))
    n_legend_rows = math.ceil(sum(bool(label) for label, *_ in parts) / LEGEND_COLUMNS)
    ax.set_ylim(len(names) - 0.5, -0.5 - 0.14 * len(names) * n_legend_rows)
    if n_legend_rows:
        ax.legend(fontsize="small", loc="upper center", ncols=LEGEND_COLUMNS, columnspacing=0.8)
    ax.grid(axis="x", alpha=0.3)


def finished(ax: Axes, x: str, y: str = "", *, is_empty: bool = False) -> Axes:
    ax.set(xlabel=x, ylabel=y)
    if is_empty:
        ax.text(0.5, 0.6, "nothing to show", transform=ax.transAxes, ha="center", color="0.4")
    if ax.get_legend() is None and ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")
    return ax
