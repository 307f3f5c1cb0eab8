"""Each integration rule's error against its time."""

from typing import Any

from jaxjm.plots.drawing import Axes, finished, new_or, rows, text

STYLES = {"float64": "-", "float32": ":"}
SMALLEST = 1e-12  # an error of 0 has no logarithm


def accuracy(table: Any, *, ax: "Axes | None" = None, **which: Any) -> Axes:
    """Each rule's error against its time, through its settings, from `Benchmark.table`."""
    found, ax = rows(table, which, "rule", "max_error", "patients_per_second"), new_or(ax)
    colours = {name: f"C{k}" for k, name in enumerate(found["rule"].unique())}
    found = found.dropna(subset="max_error")
    for (name, precision), own in found.groupby(["rule", "precision"], sort=False):
        microseconds, errors = 1e6 / own["patients_per_second"], own["max_error"].clip(SMALLEST)
        face = colours[name] if precision == "float64" else "white"
        ax.plot(microseconds, errors, f"o{STYLES[precision]}", color=colours[name], mfc=face, ms=4)
    for name in found["rule"].unique():
        ax.plot([], [], color=colours[name], label=text(name))
    if (found["precision"] == "float32").any():
        ax.plot([], [], "o:", color="0.3", mfc="white", ms=4, label="in float32")
    if len(found):
        ax.set(xscale="log", yscale="log")
        ax.legend(fontsize="small", loc="lower left")
    ax.grid(alpha=0.3)
    return finished(ax, "microseconds per patient", "largest error in a risk", is_empty=found.empty)
