"""Times first calls, later calls, and calls of growing size."""

import math
import statistics
import time
from contextlib import contextmanager

MOST_CALLS = 100


def timed(work):
    """The seconds of one call, and its result."""
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def seconds(work):
    return timed(work)[0]


def later(work, patience=0.3):
    """The median seconds of as many calls as take `patience`, but for a first that compiles."""
    with compiling() as spans:
        first = seconds(work)
    times = [seconds(work) if spans else first]
    while sum(times) < patience and len(times) < MOST_CALLS:
        times.append(seconds(work))
    return statistics.median(times)


def side_by_side(works, repeats=3):
    """Median seconds of each work after its first call. They take turns, to share any noise."""
    rounds = [{name: seconds(work) for name, work in works.items()} for _ in range(repeats + 1)]
    return {name: statistics.median(times[name] for times in rounds[1:]) for name in works}


def by_size(work_for, sizes, budget):
    """The seconds of a later call at each size, up to the last that should be within the budget."""
    found = {}
    for n in sizes:
        if _expected(found, n) > budget:
            break
        found[n] = later(work_for(n))
    return found


def _expected(found, n):
    """The smallest size's time is taken as a call's fixed cost, and the rest as proportional."""
    if not found:
        return 0
    fixed = found[min(found)]
    return fixed + (found[max(found)] - fixed) * n / max(found)


@contextmanager
def compiling():
    """A list that gains the span of time of each tracing, lowering and compilation."""
    from jax import monitoring

    spans = []

    def listen(event, start, end, **_):
        if event.startswith("/jax/core/compile/"):
            spans.append((start, end))

    monitoring.register_event_time_span_listener(listen)
    try:
        yield spans
    finally:
        monitoring.unregister_event_time_span_listener(listen)


def covered(spans):
    """Their seconds in all. Spans nest, and overlap between threads."""
    total, reached = 0, -math.inf
    for start, end in sorted(spans):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total
