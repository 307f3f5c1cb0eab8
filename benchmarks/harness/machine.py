"""What the figures were measured on, and which other packages are there to compare with."""

import os
import platform
import re
import shutil
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness.processes import output_of

PEER_SCRIPTS = Path(__file__).resolve().parents[1] / "peer_scripts"
R_PACKAGES = ("JM", "JMbayes2", "FastJM", "riskRegression")
JMSTATE_VERSION = """
from importlib.metadata import distributions
for found in distributions(name="jmstate"): print("jmstate", found.version)
"""
# R's own processes fill the cores, and BLAS threads in each would slow them badly.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def rscript(*arguments, **environment):
    return output_of("Rscript", *arguments, **ONE_THREAD, **environment)


def jmstate_python(*arguments, **environment):
    """jmstate needs PyTorch, so it may have an environment of its own."""
    return output_of(os.environ.get("JMSTATE_PYTHON", sys.executable), *arguments, **environment)


@cache
def peer_versions():
    """Of those that are installed."""
    lines = rscript(PEER_SCRIPTS / "versions.R", *R_PACKAGES) if shutil.which("Rscript") else ""
    return dict(map(str.split, (lines + jmstate_python("-c", JMSTATE_VERSION)).splitlines()))


def n_cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def processor():
    about = Path("/proc/cpuinfo")
    text = about.read_text() if about.exists() else ""
    if not (model := re.search(r"model name\s*: (.*)", text)):
        return platform.machine()
    return f"{model[1]}, {'with' if 'avx512f' in text else 'without'} AVX-512"


def machine():
    versions = {"Python": platform.python_version(), "JAX": version("jax")} | peer_versions()
    software = ", ".join(f"{name} {x}" for name, x in versions.items())
    return f"{n_cores()} cores of {processor()}; {platform.system()}; {software}."
