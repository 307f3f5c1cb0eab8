"""Reproduces the manual's figures, as Markdown. Run nothing else meanwhile.

The peers in R need Rscript on the path. If jmstate has an environment of its own, JMSTATE_PYTHON
names its interpreter. Peers that are not installed are skipped.
"""

import argparse
import ast
import compileall
import contextlib
import os
import sys
import tempfile
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks.harness.machine import machine
from benchmarks.harness.markdown import duration, paragraph, table
from benchmarks.harness.processes import cpu_seconds, in_new_process, output_of
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import timed

HERE = Path(__file__).resolve().parent
# Each section is a module here, with a function `run(settings)`. It runs in an empty folder.
GROUPS = {
    "speed": [
        *("scoring", "models", "shapes", "markers", "features", "kernels", "commands"),
        *("fitting", "sampling", "streaming", "screening", "cluster", "gpu", "peers"),
    ],
    "long": ["rules", "options", "largest"],
    "studies": [
        *("accuracy", "coverage", "calibration", "bias", "small_fits", "checks", "metrics"),
        *("dropout", "false_alarms"),
    ],
}
SECTIONS = [name for group in GROUPS.values() for name in group]
LIBRARIES = [
    *("duckdb", "jaxjm.cli", "matplotlib.figure", "numpyro.infer", "optax", "pandas"),
    *("pyarrow.dataset", "pyarrow.parquet", "rich.progress", "scipy.stats"),
]


def parse(arguments):
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="a section or a group; by default, all")
    add("--list", action="store_true", help="list the sections and their groups")
    add("--quick", action="store_true", help="small sizes and few cases, in under 5 minutes")
    add("--only", action="append", default=[], metavar="CASE", help="of a section that has it")
    add("--plot", type=Path, metavar="FILE", help="where `rules` saves its plot")
    options = parser.parse_args(arguments)
    if unknown := [x for x in options.sections if x not in (*SECTIONS, *GROUPS)]:
        parser.error(f"there is no section {unknown[0]!r}. See --list.")
    if options.plot and not options.plot.parent.is_dir():
        parser.error(f"there is no folder {str(options.plot.parent)!r} for the plot.")
    return options


def summary(name):
    """The first line of a section's docstring. Importing it would take seconds."""
    return ast.get_docstring(ast.parse((HERE / f"{name}.py").read_text())).splitlines()[0]


def list_sections():
    rows = (
        {"Section": name, "Group": group, "Measures": summary(name)}
        for group, names in GROUPS.items()
        for name in names
    )
    table("Name sections or groups to run only those.", rows)


def prepare():
    """Every new process finds this checkout, cached bytecode, and no compiled kernels."""
    for name in ("PYTHONDONTWRITEBYTECODE", "JAX_COMPILATION_CACHE_DIR"):
        os.environ.pop(name, None)
    paths = filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")])
    os.environ.update(JAXJM_CACHE="", PYTHONPATH=os.pathsep.join(paths))
    compileall.compile_dir(HERE.parent / "jaxjm", quiet=1)
    output_of(sys.executable, "-c", f"import {', '.join(LIBRARIES)}")


def section(name, settings, cache):
    """Runs one, in a process of its own."""
    sys.dont_write_bytecode = False
    if name in GROUPS["studies"]:  # They time nothing, so they may share what they compile.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        import_module(f"benchmarks.{name}").run(settings)


def succeeds(name, *arguments):
    try:
        in_new_process(section, name, *arguments)
    except Exception:
        traceback.print_exc()
        return False
    return True


def run(names, settings):
    """Returns the names of those that failed."""
    failed = []
    with tempfile.TemporaryDirectory() as cache:
        for name in names:
            paragraph(f"## {name}")
            before = cpu_seconds()
            taken, is_done = timed(partial(succeeds, name, settings, cache))
            spent = f"{duration(taken)}, with {duration(cpu_seconds() - before)} of CPU time"
            paragraph(f"`{name}` {'took' if is_done else 'FAILED after'} {spent}.")
            failed += [] if is_done else [name]
    return failed


def main(arguments=None):
    options = parse(arguments)
    if options.list:
        list_sections()
        return 0
    names = dict.fromkeys(
        x for name in options.sections or GROUPS for x in GROUPS.get(name, [name])
    )
    plot = options.plot and options.plot.resolve()
    prepare()
    paragraph(machine())
    taken, failed = timed(lambda: run(names, Settings(options.quick, tuple(options.only), plot)))
    outcome = f"These failed: {', '.join(failed)}." if failed else "Every section ran."
    paragraph(f"{outcome} In all, {duration(taken)}.")
    return int(bool(failed))
