"""Detects a process that was forked after JAX started, where any computation would deadlock."""

import os

# JAX's public functions cannot report whether a backend has started without starting one.
from jax._src.xla_bridge import backends_are_initialized

_was_started_at_fork = False
_has_inherited_backend = False


def require_usable_backend() -> None:
    """Raise `RuntimeError` if this process inherited JAX's backend, but not its threads."""
    if _has_inherited_backend:
        raise RuntimeError(
            "This process was forked after JAX had started in its parent, so JAX would deadlock "
            "here. Start worker processes with multiprocessing.get_context('spawn'), or use "
            "threads. In a server that forks, such as gunicorn with --preload, call only "
            "jaxjm.load before the fork, or remove --preload."
        )


def _record_backend_state() -> None:
    """Runs in the parent, because the query takes a lock that a child may inherit locked."""
    global _was_started_at_fork
    _was_started_at_fork = _has_inherited_backend or backends_are_initialized()


def _inherit_backend_state() -> None:
    global _has_inherited_backend
    _has_inherited_backend = _was_started_at_fork


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(before=_record_backend_state, after_in_child=_inherit_backend_state)
