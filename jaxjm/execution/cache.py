"""Keeps traced and compiled kernels on disk, so that the next process starts quickly.

JAX's own cache spares compiling a kernel, but looks it up only after tracing it, which takes longer
than a small job. So traces are kept too, as are small results that need a slow import. They are
found by the names of the functions and classes that they came from, which is safe only where all of
those are jaxjm's: at the command line.
"""

import hashlib
import io
import logging
import os
import pickle
import platform
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from jaxjm.atomic import write_atomically
from jaxjm.execution.devices import on_cpu

Result = TypeVar("Result")

MOST_BYTES = 2**28
LIBRARIES = ("jax", "jaxlib", "equinox", "formulaic", "numpyro", "numpy", "scipy")
CACHE_MISS_MESSAGE = "PERSISTENT COMPILATION CACHE MISS"

_traces: Path | None = None


def keep_kernels_in(folder: Path) -> None:
    """For the rest of this process. It raises OSError if the folder is not fit for that."""
    global _traces
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_private(folder)
    # Compiled code may use any instruction that this processor has, and machines share folders.
    processor = platform.machine(), np.show_config("dicts").get("SIMD Extensions")
    compiled, traces = folder / f"compiled-{_digest(processor)}", folder / f"traced-{_release()}"
    _prune(folder)
    for own in (compiled, traces):
        own.mkdir(exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", str(compiled))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    _replace_unreadable_executables(compiled)
    _traces = traces


def _replace_unreadable_executables(directory: Path) -> None:
    """Delete the file of each cache miss in `directory`, so that JAX writes it again.

    JAX does not write entries atomically, and never overwrites one. It would otherwise warn about
    a truncated entry, and recompile it, in every run. Only its log gives the key of a miss.
    """
    logger = logging.getLogger("jax._src.compiler")
    original_level = logger.getEffectiveLevel()

    def filter_record(record: logging.LogRecord) -> bool:
        match record.args:
            case (_, cache_key) if str(record.msg).startswith(CACHE_MISS_MESSAGE):
                with suppress(OSError):  # usually there is no such file
                    (directory / f"{cache_key}-cache").unlink()
        return record.levelno >= original_level

    logger.addFilter(filter_record)
    logger.setLevel(logging.DEBUG)
    warnings.filterwarnings("ignore", "Error reading persistent compilation cache entry")


def kept(function: Callable[..., Result], *arguments: Any) -> Result:
    """The result of a pure function, from disk if an earlier process had it."""
    make = partial(function, *arguments)
    return make() if (path := _path_for(make)) is None else _found_or_made(path, make)


def remembered(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """For `jax.jit`: the same function of pytrees, but a CPU's trace of it is kept."""

    def recalled(*arguments: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(arguments)
        types = [(x.shape, x.dtype.name, x.weak_type) for x in map(jax.typeof, leaves)]
        path = _path_for((function, structure, types, jax.enable_x64.value))
        if path is None or not on_cpu():
            return function(*arguments)
        trace, places = _found_or_made(path, partial(_trace, function, structure, leaves))
        return jax.tree.map(jax.export.deserialize(trace).call(*leaves).__getitem__, places)

    return recalled


def _trace(function: Callable[..., PyTree], structure: Any, leaves: list) -> tuple[bytearray, Any]:
    """A function from leaves to leaves, and its results with each leaf's number in its place."""
    places = []

    def flat(*leaves: Any) -> list:
        found, own = jax.tree.flatten(function(*jax.tree.unflatten(structure, leaves)))
        places.append(jax.tree.unflatten(own, range(len(found))))
        return found

    return jax.export.export(jax.jit(flat), platforms=["cpu"])(*leaves).serialize(), places[0]


def _path_for(key: Any) -> Path | None:
    try:
        return _traces and _traces / _digest(key)
    except (pickle.PicklingError, AttributeError, TypeError):  # a closure, which has no name
        return None


def _found_or_made(path: Path, make: Callable[[], Result]) -> Result:
    with suppress(OSError):
        checksum, content = (whole := path.read_bytes())[:32], whole[32:]
        if checksum == hashlib.sha256(content).digest():
            return pickle.loads(content)
    content = pickle.dumps(result := make())
    with suppress(OSError), write_atomically(path) as file:  # a full disk costs only speed
        file.write(hashlib.sha256(content).digest() + content)
    return result


def _digest(value: Any) -> str:
    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.fast = True  # so that equal values give equal bytes, whether or not they are shared
    pickler.dump(value)
    return hashlib.sha256(buffer.getvalue()).hexdigest()[:32]


def _release() -> str:
    """Of everything besides its arguments that a trace depends on."""
    sources = [x.read_bytes() for x in sorted(Path(__file__).parents[1].rglob("*.py"))]
    settings = sorted(x for x in os.environ.items() if x[0].startswith("JAX_"))
    return _digest((sources, settings, [version(name) for name in LIBRARIES]))


def _require_private(folder: Path) -> None:
    """What is kept there is run as code."""
    status = folder.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"others can write to {str(folder)!r}")


def _prune(folder: Path) -> None:
    """Removes the oldest kernels, and nothing else that the folder may hold."""
    own = (x for kind in ("compiled", "traced") for x in folder.glob(f"{kind}-{'[0-9a-f]' * 32}/*"))
    with suppress(OSError):  # another process is doing the same
        room = MOST_BYTES
        for status, path in sorted(((x.stat(), x) for x in own), key=lambda x: -x[0].st_mtime):
            if (room := room - status.st_size) < 0 and path.is_file():
                path.unlink()
