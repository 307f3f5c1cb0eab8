"""Turns termination signals into `SystemExit`, so that a command's cleanup code runs."""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

TERMINATION_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGTERM", "SIGHUP", "SIGQUIT")
    if hasattr(signal, name)  # Windows has only SIGTERM
]


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Exit with status 128 plus the signal number.

    A signal that is already handled or ignored, as SIGHUP is under `nohup`, stays so.
    """
    with ExitStack() as stack:
        for signal_number in TERMINATION_SIGNALS:
            if signal.getsignal(signal_number) == signal.SIG_DFL:
                stack.callback(signal.signal, signal_number, signal.SIG_DFL)
                signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
        yield
