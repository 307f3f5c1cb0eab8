"""Runs functions and commands in new processes, where first calls and peak memory are true."""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness.markdown import duration, gigabytes
from benchmarks.harness.timing import seconds


class Cost(NamedTuple):
    """The seconds of a first call and of any later one, and the process's peak memory."""

    first: float
    later: float | None
    peak: int

    def cells(self, first="First call", later="Later"):
        return {
            first: duration(self.first),
            later: "" if self.later is None else duration(self.later),
            "Peak memory": gigabytes(self.peak),
        }


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_memory():
    """This process's, in bytes. On Linux, getrusage would count its parent's too."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return _most_resident(resource.RUSAGE_SELF)


def _most_resident(who):
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def cpu_seconds():
    """Of all the child processes that have ended."""
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def output_of(*command, **environment):
    """What a program prints. If it fails, the error has what it said."""
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def command_cost(*arguments, again=True):
    """Of `jaxjm ARGUMENTS`: first with an empty compilation cache, and later with that run's."""
    return in_new_process(_command_cost, arguments, again)  # a small parent adds no memory


def _command_cost(arguments, again):
    with tempfile.TemporaryDirectory() as cache:

        def run():
            output_of(sys.executable, "-m", "jaxjm", *arguments, JAXJM_CACHE=cache)

        cold, warm = seconds(run), seconds(run) if again else None
    return Cost(cold, warm, _most_resident(resource.RUSAGE_CHILDREN))
