"""Runs the `jaxjm` command as a process of its own, set up to start and end quickly."""

import gc
import os
from pathlib import Path

from platformdirs import user_cache_dir

from jaxjm.cli import app
from jaxjm.cli.shared import notify
from jaxjm.execution.cache import keep_kernels_in

CACHE = "JAXJM_CACHE"


def main() -> None:
    # Imports and tracing make many objects that live to the end, and searching them is slow.
    gc.freeze()
    gc.set_threshold(200_000)
    _use_cache()
    try:
        # On Windows, Typer would expand a quoted pattern into several positional arguments.
        app(prog_name="jaxjm", windows_expand_args=False)
    finally:
        gc.freeze()


def _use_cache() -> None:
    folder = os.environ.get(CACHE, user_cache_dir("jaxjm"))
    try:
        if folder:
            keep_kernels_in(Path(folder).expanduser())
    except OSError as error:
        notify(
            f"Compiled code is not kept for the next run: {error}. Set {CACHE} to a folder of your "
            "own, or to nothing."
        )
