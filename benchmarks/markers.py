"""Scoring speed by the number of Gaussian markers."""

from functools import partial

import jaxjm as jm
from benchmarks.catalogue import CASES, D, exchangeable, gaussians
from benchmarks.harness.markdown import duration, number, ratio, table
from benchmarks.harness.timing import seconds, side_by_side
from benchmarks.workloads import CALL, as_arrays, resized

N_DISTINCT = 500

THREE_MARKERS = jm.JointModel(
    markers={
        "bili": jm.Marker("log(serBilir) ~ year", random="1 + year"),
        "albumin": jm.Marker("albumin ~ year", random="1 + year"),
        "hepatomegaly": jm.Marker("hepatomegaly ~ year", family=jm.Bernoulli()),
    },
    events={"death": jm.Event("drug + age + value(bili) + value(albumin) + value(hepatomegaly)")},
    time="year",
    event_time="years",
    status="status2",
)


def scorers(count, n):
    case = gaussians(count, exchangeable(count, 0.3, D)) if count > 1 else CASES["standard"]
    known = case.model.with_parameters(case.parameters)
    tables = resized(case.at_risk(min(n, N_DISTINCT)), n)
    return {
        (count, "pandas"): partial(known.predict, *tables, **CALL),
        (count, "arrays"): partial(jm.score, known.kernel_model, as_arrays(known, tables), **CALL),
    }


def rows(counts, n):
    works = {key: work for count in counts for key, work in scorers(count, n).items()}
    first = {count: seconds(works[count, "pandas"]) for count in counts}
    taken = side_by_side(works)
    for count in counts:
        row = {"Markers": count, "First call": duration(first[count])}
        for kind in ("pandas", "arrays"):
            times = ratio(taken[count, kind] / taken[counts[0], kind])
            row[f"From {kind}"] = f"{number(n / taken[count, kind])} ({times})"
        yield row


def run(settings):
    counts, n = settings.size(((1, 2, 3, 5), 100_000), quick=((2,), 100))
    settings.leaves_out("1, 3 and 5 markers")
    table(
        f"""Patients a second, over {n:,}; in brackets, the time over the first row's. Each marker
        has a random intercept and slope, and all are correlated.""",
        rows(counts, n),
    )
