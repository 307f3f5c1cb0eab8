"""Prints tables and figures as the manual has them."""

import math
import textwrap


def paragraph(text):
    print(
        textwrap.fill(" ".join(text.split()), 110, break_on_hyphens=False), end="\n\n", flush=True
    )


def table(caption, rows):
    """Prints each row, a dictionary, as soon as it comes. The first one's keys are the header."""
    paragraph(caption)
    header = None
    for row in rows:
        if header is None:
            header = list(row)
            print(_line(header), "|---" * len(header) + "|", sep="\n")
        print(_line(row.get(name, "") for name in header), flush=True)
    print(flush=True)


def sideways(columns):
    """The rows of a table whose columns, by name, are these dictionaries."""
    for name in next(iter(columns.values())):
        yield {"": name} | {title: column[name] for title, column in columns.items()}


def _line(cells):
    return f"| {' | '.join(map(str, cells))} |"


def number(x, digits=3):
    """To that many significant digits, and never with an exponent."""
    if x == 0 or not math.isfinite(x):
        return f"{x:g}"
    x = float(f"{x:.{digits}g}")
    return f"{x:,.{max(0, digits - 1 - math.floor(math.log10(abs(x))))}f}"


def ratio(x):
    return number(x, 2 if x < 10 else 3)


def duration(seconds):
    return f"{ratio(1000 * seconds)} ms" if seconds < 0.1 else f"{ratio(seconds)} s"


def gigabytes(n_bytes):
    return f"{n_bytes / 1e9:.1f} GB"


def small(x):
    """Such as 2.3e-5."""
    return f"{x:.1e}".replace("e-0", "e-") if x else "0"
