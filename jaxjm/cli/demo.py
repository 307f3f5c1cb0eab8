"""`jaxjm demo`: simulate a cohort, fit the model to the start of it, and score it."""

import time
from collections.abc import Callable
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from jaxjm import plots
from jaxjm.cli.shared import PLOT_SUFFIXES, plotting
from jaxjm.files.writing import check_output
from jaxjm.model import JointModel
from jaxjm.specification.events import Event, Weibull
from jaxjm.specification.markers import Marker

LANDMARK, HORIZONS, MOST_FITTED = 5.0, (1.0, 3.0, 5.0), 5000
PLOT = "jaxjm-demo.png"

TRUTH = {
    "markers": {"marker": {"coefficients": {"Intercept": 0.5, "year": 0.18}, "sigma": 0.35}},
    "random_effects": {"covariance": [[1.0, 0.07], [0.07, 0.032]]},
    "events": {
        "death": {
            "coefficients": {"age": 0.06, "value(marker)": 1.25},
            "baseline": {"intercept": -7.5, "shape": 1.1},
        }
    },
}


def demo(
    patients: Annotated[
        int, typer.Option(help="How many to simulate.", min=200, max=10**7)
    ] = 200_000,
    seed: Annotated[int, typer.Option(help="Seed of the simulation.", min=0, max=2**32)] = 0,
    plot: Annotated[
        Path | None, typer.Option(help=f"A .png, .svg or .pdf file. By default, a new {PLOT}.")
    ] = None,
) -> None:
    """Simulate a cohort, fit the model, score the patients, and plot one of them."""
    import pandas as pd  # slow to import, and the other commands may not need it

    check_output(plot, [], PLOT_SUFFIXES)
    model = _model()
    ages = pd.DataFrame({"age": np.random.default_rng(seed).normal(50, 10, patients).round(1)})
    visits, outcomes = model.with_parameters(TRUTH).simulate(
        ages, follow_up=(4, 14), visit_gap=1, irregularity=0.5, seed=seed
    )
    print(f"Simulated {patients:,} patients, with {len(visits):,} visits.")

    training = visits[visits["id"] < MOST_FITTED], outcomes[:MOST_FITTED]
    fit, first, later = _timed(lambda: model.fit(*training, progress=False))
    print(f"\n{fit.summary()}\n\nThe true coefficients of the hazard are 0.06 and 1.25.")
    print(f"Fitted in {later:.2f} s. The first call, which compiles, took {first:.1f} s.\n")

    at_risk = outcomes[outcomes["years"] > LANDMARK]
    history = visits[visits["id"].isin(at_risk["id"]) & (visits["year"] <= LANDMARK)]
    risks, first, later = _timed(
        lambda: fit.predict(history, at_risk, landmark=LANDMARK, horizons=HORIZONS, progress=False)
    )
    shown = risks.head(4 * len(HORIZONS))[["id", "n_visits", "horizon", "risk", "error"]]
    formats = {"risk": "{:.4f}".format, "error": "{:.0e}".format}
    print(f"Risks of the {len(at_risk):,} who are event-free at year {LANDMARK:g}:")
    print(shown.to_string(index=False, formatters=formats))
    print(
        f"\nScored {len(at_risk) / later:,.0f} patients a second, from tables to table. "
        f"The first call took {first:.1f} s."
    )
    longest = risks[risks["horizon"] == HORIZONS[-1]]
    chosen = longest["id"][(longest["risk"] - 0.5).abs().idxmin()]
    with plotting(plot := plot or _unused(Path(PLOT))) as ax:
        plots.patient(
            fit, history, at_risk, id=chosen, landmark=LANDMARK, horizon=HORIZONS[-1], ax=ax
        )
    print(f"Saved a plot of patient {chosen} as {plot}.")


def _model() -> JointModel:
    return JointModel(
        markers={"marker": Marker("value ~ year", random="1 + year")},
        events={"death": Event("age + value(marker)", baseline=Weibull())},
        time="year",
        event_time="years",
        status="died",
    )


def _unused(path: Path) -> Path:
    others = (path.with_stem(f"{path.stem}-{k}") for k in count(2))
    return next(x for x in chain([path], others) if not x.exists())


def _timed(work: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, and the seconds of a first call and of a second."""
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - started)
    return result, seconds[0], seconds[1]
